package perdure

import "testing"

// This only picks the credentials. It connects to nothing.
func TestAKeyLeavesTheMachineOnlyOverTLSUnlessThatIsTurnedOff(t *testing.T) {
	for connection, want := range map[Connection]string{
		{Address: "perdure.invalid:1", APIKey: "key"}:               "tls",
		{Address: "localhost:1,perdure.invalid:1", APIKey: "key"}:   "tls",
		{Address: "localhost:1", TLS: "true"}:                       "tls",
		{Address: "localhost:1,127.0.0.1:1,[::1]:1", APIKey: "key"}: "insecure",
		{Address: "perdure.invalid:1", APIKey: "key", TLS: "false"}: "insecure",
		{Address: "perdure.invalid:1", APIKey: "key", TLS: "Off"}:   "insecure",
		{Address: "localhost:1", TLS: "yes "}:                       "tls",
		{Address: "perdure.invalid:1"}:                              "insecure",
	} {
		_, local, err := parseAddresses(connection.Address)
		if err != nil {
			t.Fatal(err)
		}

		transport, err := connection.transport(local)
		if err != nil {
			t.Fatal(err)
		}

		if got := transport.Info().SecurityProtocol; got != want {
			t.Errorf("%+v is %s, want %s", connection, got, want)
		}
	}
}
