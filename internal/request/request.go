// Package request turns what a user wrote into what a container asks for.
package request

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/gpufence/gpufence/internal/size"
)

// Request is what one container asks for.
type Request struct {
	Memory    size.Size
	Source    Source    // where Memory was written
	Injection Injection // empty leaves it to the operator
}

// IsEmpty reports whether the container asks for no fence.
func (r Request) IsEmpty() bool { return r.Memory.IsNone() }

// Source is the annotation or flag that a value came from.
type Source struct {
	Key   string `json:"key"`
	Value string `json:"value"`
	// Aimed is set when the value was written for this container and not for its whole pod.
	Aimed bool `json:"-"`
}

// Wrap puts the key and the value in front of an error.
func (s Source) Wrap(err error) error {
	return fmt.Errorf("%s=%s: %w", printable(s.Key), quote(s.Value), err)
}

// quote keeps a message on one line and of readable length, whatever the user wrote.
func quote(text string) string {
	const most = 120
	if len(text) > most {
		return strconv.Quote(text[:most]) + "..."
	}
	return strconv.Quote(text)
}

func printable(key string) string {
	if quoted := quote(key); quoted != `"`+key+`"` {
		return quoted
	}
	return key
}

// Memory makes a request from a memory limit alone.
func Memory(source Source) (Request, error) {
	memory, err := size.Parse(source.Value)
	if err != nil {
		return Request{}, source.Wrap(err)
	}
	return Request{Memory: memory, Source: source}, nil
}

// Injection is how the library gets into a container's processes.
type Injection string

// The ways to inject.
const (
	InjectFile Injection = "file" // a mounted /etc/ld.so.preload
	InjectEnv  Injection = "env"  // LD_PRELOAD
)

// ParseInjection reads an Injection in any letter case.
func ParseInjection(text string) (Injection, error) {
	injection := Injection(strings.ToLower(strings.TrimSpace(text)))
	if injection != InjectFile && injection != InjectEnv {
		return "", fmt.Errorf("write %s (mounts /etc/ld.so.preload) or %s (sets LD_PRELOAD)", InjectFile, InjectEnv)
	}
	return injection, nil
}
