# The pipeline of order.py, as a file. With `perdure dev order:app` running: perdure start order.yaml --wait
name: order
secrets: {card_token: tok-example}
stages:
  - name: validate
    handler: validate
    input: &order {id: order-42, items: [kettle, teapot], total_cents: 12900}
  - {name: reserve, handler: reserve, input: *order, depends_on: [validate]}
  - {name: charge, handler: charge, input: *order, depends_on: [validate]}
  - {name: pack, handler: pack, input: *order}
  - {name: ship, handler: ship, input: *order}
