"""How a pure function runs: eagerly, traced, or compiled. All private torch APIs stay in this package."""
