package install

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"
)

const (
	binaryTimeout = time.Minute
	noBinary      = "none"
)

// binary is a runtime's own program. It checks copies of the files, before any real one is touched.
type binary struct {
	path    string // here, not under the root
	version string // what --version printed
}

// findBinary returns nil, with a note, if there is none that runs.
func (p *planner) findBinary() (*binary, error) {
	if p.Binary == noBinary {
		return nil, nil
	}
	name := p.Binary
	if name == "" {
		name = p.root.FindProgram(p.runtime)
	}
	b, err := &binary{}, errors.New("it was not found")
	if p.root.IsProgram(name) {
		if b.path, err = p.root.Resolve(name); err == nil {
			b.version, err = b.run(nil, "--version")
		}
	}
	if err == nil {
		return b, nil
	}
	if p.Binary != "" {
		return nil, fmt.Errorf("run %q: %w; give another --binary, or %s", p.root.show(name), err, noBinary)
	}
	p.note(fmt.Sprintf("%s has not checked this: %v. Name it with --binary.", p.runtime, err))
	return nil, nil
}

// run returns the output. An error holds the program's last words.
func (b *binary) run(env []string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), binaryTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, b.path, args...)
	var stderr bytes.Buffer
	cmd.Env, cmd.Stderr, cmd.WaitDelay = append(os.Environ(), env...), &stderr, time.Second
	output, err := cmd.Output()
	if words := strings.TrimSpace(stderr.String()); err != nil && words != "" {
		err = errors.New(words[strings.LastIndexByte(words, '\n')+1:])
	}
	return string(output), err
}

// withCopies calls check with a copy of each file, in order, and puts the real names in its error.
func withCopies(files layers, check func(dir string, copies []string) error) error {
	dir, err := os.MkdirTemp("", "gpufence-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	var copies, names []string
	for i, file := range files {
		path := filepath.Join(dir, fmt.Sprintf("%04d.toml", i))
		if err := os.WriteFile(path, file.content, 0o600); err != nil {
			return err
		}
		copies, names = append(copies, path), append(names, path, file.name)
	}
	if err := check(dir, copies); err != nil {
		return errors.New(strings.NewReplacer(names...).Replace(err.Error()))
	}
	return nil
}
