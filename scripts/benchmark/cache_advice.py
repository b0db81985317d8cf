def measure(chosen):
    raise NotImplementedError
