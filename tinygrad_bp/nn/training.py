class DivergedError(RuntimeError): ...


def fit():
    raise NotImplementedError
