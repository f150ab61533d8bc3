"""From a composed config to built objects. Only this package and `cli` know of Hydra."""
