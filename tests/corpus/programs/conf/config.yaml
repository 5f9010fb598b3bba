rate: 0.05
epochs: 5
