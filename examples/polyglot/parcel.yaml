name: quote
stages:
  - {name: best_quote, handler: best_quote, input: {kilos: 3, seconds: 5}}
