package perdure_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"
)

func readmeBlocks(t *testing.T, language string) (blocks []string) {
	readme, err := os.ReadFile("README.md")
	must(t, err)

	for _, match := range regexp.MustCompile("(?s)```"+language+"\n(.*?)```").FindAllSubmatch(readme, -1) {
		blocks = append(blocks, string(match[1]))
	}

	return blocks
}

// install follows the README's install lines in a new folder, and returns the program as a command.
func install(t *testing.T, source string) *exec.Cmd {
	checkout, err := filepath.Abs("../..")
	must(t, err)

	folder := t.TempDir()
	must(t, os.WriteFile(filepath.Join(folder, "main.go"), []byte(source), 0o644))

	shell := exec.CommandContext(t.Context(), "sh", "-ec", readmeBlocks(t, "sh")[0])
	shell.Dir, shell.Env = folder, append(os.Environ(), "PERDURE="+checkout)

	if output, err := shell.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}

	sums, err := os.ReadFile(filepath.Join(folder, "go.sum"))
	must(t, err)
	equal(t, strings.Contains(string(sums), "honnef.co"), false)

	program := exec.CommandContext(t.Context(), filepath.Join(folder, "shop"))
	program.Env, program.Stderr = append(os.Environ(), "PERDURE_ADDRESS="+shared.address), os.Stderr

	return program
}

func TestTheReadmesProgramsInstallAndRunOutsideTheCheckout(t *testing.T) {
	t.Parallel()

	examples := readmeBlocks(t, "go")
	equal(t, len(examples), 5)

	worker, client := install(t, examples[0]), install(t, examples[1])
	must(t, worker.Start())

	output, err := client.Output()
	must(t, err)
	equal(t, string(output), "hold-42\n")

	must(t, worker.Process.Signal(syscall.SIGTERM))
	must(t, worker.Wait())
}

func TestTheReadmesProgramFollowsItsOwnStream(t *testing.T) {
	t.Parallel()

	output, err := install(t, readmeBlocks(t, "go")[3]).Output()
	must(t, err)
	equal(t, string(output), "[one word after another]\n")
}

func TestTheReadmesProgramPassesBlobs(t *testing.T) {
	t.Parallel()

	output, err := install(t, readmeBlocks(t, "go")[4]).Output()
	must(t, err)
	equal(t, string(output), "10000000 QUIET\n")
}

func TestTheReadmesClientCallsItsPythonWorkflowAndEntity(t *testing.T) {
	t.Parallel()

	client := install(t, readmeBlocks(t, "go")[2])

	worker := exec.Command("perdure", "worker", "carts:app", "--address", shared.address)
	worker.Dir, worker.Stderr = t.TempDir(), t.Output()
	must(t, os.WriteFile(filepath.Join(worker.Dir, "carts.py"), []byte(readmeBlocks(t, "python")[0]), 0o644))
	must(t, worker.Start())
	defer worker.Wait()
	defer worker.Process.Kill()

	// Without a worker, the client would wait for ever.
	var output strings.Builder
	client.Stdout = &output
	must(t, client.Start())
	defer time.AfterFunc(patience, func() { client.Process.Kill() }).Stop()

	must(t, client.Wait())
	equal(t, output.String(), "2 1 [tea]\n")
}
