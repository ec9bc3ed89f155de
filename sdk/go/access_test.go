package perdure_test

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"perdure"
	pb "perdure/perdurev1"
)

func selfSigned(t *testing.T) (certificateFile, keyFile string) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must(t, err)

	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	must(t, err)

	private, err := x509.MarshalPKCS8PrivateKey(key)
	must(t, err)

	write := func(kind string, data []byte) string {
		file := filepath.Join(t.TempDir(), "file.pem")
		must(t, os.WriteFile(file, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: data}), 0o600))
		return file
	}

	return write("CERTIFICATE", certificate), write("PRIVATE KEY", private)
}

func TestAServerWithTLSAndKeys(t *testing.T) {
	t.Parallel()

	certificate, key := selfSigned(t)
	s := ownServer(t, "--tls-cert", certificate, "--tls-key", key)

	connect := func(t *testing.T, apiKey, tls string) *rig {
		r := rigWith(t, perdure.WorkerOptions{Connection: perdure.Connection{Address: s.address, APIKey: apiKey, TLS: tls}})
		perdure.Handle(r.worker, "guarded", echo[int])
		return r
	}

	r := connect(t, "", certificate)
	admin, err := pb.NewKeyServiceClient(r.client.Channel()).CreateKey(r.ctx, &pb.CreateKeyRequest{Role: pb.Role_ROLE_ADMIN})
	must(t, err)

	t.Run("serves the right key", func(t *testing.T) {
		r := connect(t, admin.Key, certificate)
		r.serve()

		equal(t, result[int](r, r.start("guarded", 3)), 3)
	})

	t.Run("ends a worker with the wrong key", func(t *testing.T) {
		r := connect(t, "wrong", certificate)

		equal(t, status.Code(r.worker.Run(r.ctx)), codes.Unauthenticated)
	})

	t.Run("is not trusted without its authority", func(t *testing.T) {
		r := connect(t, admin.Key, "true")

		r.eventually("the certificate was turned down", func() bool {
			brief, cancel := context.WithTimeout(r.ctx, 200*time.Millisecond)
			defer cancel()

			_, err := r.client.Start(brief, "guarded", 3, nil)
			return strings.Contains(fmt.Sprint(err), "unknown authority")
		})
	})
}
