"""The model from which pythonfmu builds the FMU for the manual's recipe."""

from pythonfmu import Fmi2Causality, Fmi2Initial, Fmi2Slave, Fmi2Variability, Real


class HeaterModel(Fmi2Slave):
    def __init__(self, **options):
        super().__init__(**options)
        self.temperature, self.power, self.outside, self.capacity = 15.0, 0.0, 0.0, 1e5
        self.register_variable(Real("temperature", causality=Fmi2Causality.output, initial=Fmi2Initial.exact))
        self.register_variable(Real("power", causality=Fmi2Causality.input))
        for name in ("outside", "capacity"):
            self.register_variable(Real(name, causality=Fmi2Causality.parameter, variability=Fmi2Variability.fixed))

    def do_step(self, current_time, step_size):
        self.temperature += step_size * (self.power - 50 * (self.temperature - self.outside)) / self.capacity
        return True
