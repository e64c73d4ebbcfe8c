"""One small rule for each kind of growth or waste. `judge.RULES` lists them."""
