"""One sigmoid neuron learns AND and OR but not XOR. One hidden layer learns XOR too."""

import numpy as np

from tinygrad_bp import nn, optim

X = np.array([[0.0, 0.0], [0.0, 1.0], [1.0, 0.0], [1.0, 1.0]])
GATES = {"AND": [0, 0, 0, 1], "OR": [0, 1, 1, 1], "XOR": [0, 1, 1, 0]}


def learn(gate, sizes):
    y = np.array(GATES[gate], dtype=float)[:, None]
    net = nn.MLP(sizes, rng=0)
    nn.fit(net, X, y, optimizer=optim.SGD(net.parameters(), lr=5.0), epochs=3000, progress=False)
    outputs = net(X).data
    verdict = "learned" if np.abs(outputs - y).max() < 0.2 else "not learned"
    print(f"{gate:3} by {'-'.join(map(str, sizes)):5}  {outputs.ravel().round(2)}  {verdict}")


if __name__ == "__main__":
    for gate in GATES:
        learn(gate, [2, 1])
    learn("XOR", [2, 4, 1])
