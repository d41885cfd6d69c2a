"""The settings of the built-in methods. Each is registered in `easydel.method_settings`, as a plug-in's is."""
