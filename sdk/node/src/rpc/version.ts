/**
 * Tells the server with every call which library and protocol version are calling, so that the server sends
 * nothing that this library would misread.
 */
export const VERSION_HEADERS = { "perdure-sdk": "node/0.2.0", "perdure-protocol": "2" };
