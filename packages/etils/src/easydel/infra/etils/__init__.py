"""Enums, type aliases and command-line flags of the EasyDeL infra API."""
