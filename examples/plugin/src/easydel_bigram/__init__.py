"""An example plug-in. Entry points name its modules, so nothing here is imported until it is used."""
