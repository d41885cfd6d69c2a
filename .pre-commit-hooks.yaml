- id: easydel-validate
  name: Validate ELM configs
  description: Reports every problem in each config. Needs the `easydel` command, from easydel-elm, on the PATH.
  entry: easydel validate
  language: system
  files: (^|/)configs?/.*\.(json|toml|ya?ml)$
