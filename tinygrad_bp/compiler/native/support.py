def runs_to_repay(program):
    return float("inf")
