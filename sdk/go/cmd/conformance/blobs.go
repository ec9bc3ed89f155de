package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"os"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"perdure"
)

type uploadInput struct {
	Path string `json:"path"`
	From string `json:"from"`
}

type downloadInput struct {
	Blob   *perdure.Blob `json:"blob"`
	Digest string        `json:"digest,omitzero"`
	Size   int64         `json:"size,omitzero"`
}

func upload(_ context.Context, task *perdure.Task, input uploadInput) (map[string][]perdure.Blob, error) {
	file, err := os.Open(input.Path)
	if err != nil {
		return nil, err
	}
	defer file.Close()

	var content io.Reader = file

	switch input.From {
	case "bytes":
		data, err := io.ReadAll(file)
		if err != nil {
			return nil, err
		}
		content = bytes.NewReader(data)

	case "stream":
		content = struct{ io.Reader }{file}
	}

	blob, err := task.UploadBlob(content)
	return map[string][]perdure.Blob{"blobs": {blob}}, err
}

func download(_ context.Context, task *perdure.Task, input downloadInput) (string, error) {
	if input.Blob == nil {
		input.Blob = &perdure.Blob{Digest: input.Digest, Size: input.Size}
	}

	hash, err := hashOf(task.OpenBlob(*input.Blob))

	switch status.Code(err) {
	case codes.NotFound:
		return "NOT_FOUND", nil
	case codes.DataLoss:
		return "DATA_LOSS", nil
	default:
		return hash, err
	}
}

func startWithBlob(ctx context.Context, client *perdure.Client, name, path string) (*perdure.Run, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()

	blob, err := client.UploadBlob(ctx, file)
	if err != nil {
		return nil, err
	}

	return client.Start(ctx, name, blob, nil)
}

func readBlob(ctx context.Context, client *perdure.Client, runID string) (string, error) {
	var blob perdure.Blob
	if err := client.Run(runID).Result(ctx, &blob); err != nil {
		return "", err
	}

	return hashOf(client.OpenBlob(ctx, blob))
}

func hashOf(content io.ReadCloser, err error) (string, error) {
	if err != nil {
		return "", err
	}
	defer content.Close()

	hash := sha256.New()
	_, err = io.Copy(hash, content)

	return fmt.Sprintf("%x", hash.Sum(nil)), err
}
