// Package perdure runs handlers for a Perdure server, and starts and awaits its runs.
//
// A [Worker] serves the functions that were given to [Handle]. Each gets a context that ends when
// its attempt should stop, a [Task], and its decoded input. A [Client] starts a handler or a
// [Pipeline], and returns a [Run]. It also calls an [Entity].
//
// Payloads are converted by [encoding/json]. A number that is decoded into an interface is a
// [encoding/json.Number], so that it keeps every digit.
package perdure
