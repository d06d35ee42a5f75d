package config

import (
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// A setter checks one value and stores it.
type setter = func(string) error

func absolutePath(target *string) setter {
	return func(value string) error {
		if !filepath.IsAbs(value) || strings.ContainsRune(value, 0) {
			return errors.New("write an absolute path")
		}
		*target = filepath.Clean(value)
		return nil
	}
}

func oneOf[T ~string](target *T, choices ...T) setter {
	return func(value string) error {
		if *target = T(strings.ToLower(strings.TrimSpace(value))); !slices.Contains(choices, *target) {
			return fmt.Errorf("write one of %s", strings.Trim(fmt.Sprint(choices), "[]"))
		}
		return nil
	}
}

func onOrOff(target *bool) setter {
	return func(value string) (err error) {
		if *target, err = strconv.ParseBool(strings.ToLower(strings.TrimSpace(value))); err != nil {
			return errors.New("write true or false")
		}
		return nil
	}
}

func matching(pattern, fix string) func(*string) setter {
	return func(target *string) setter {
		return func(value string) error {
			if *target = strings.TrimSpace(value); !regexp.MustCompile("^(?:" + pattern + ")$").MatchString(*target) {
				return errors.New("write " + fix)
			}
			return nil
		}
	}
}

// listOf reads items separated by commas, which is also how a YAML list arrives.
func listOf[T any](target *[]T, item func(*T) setter) setter {
	return func(value string) error {
		*target = nil
		for text := range strings.SplitSeq(value, ",") {
			var parsed T
			if text = strings.TrimSpace(text); text == "" {
				continue
			}
			if err := item(&parsed)(text); err != nil {
				return err
			}
			*target = append(*target, parsed)
		}
		return nil
	}
}

func listenAddress(target *string) setter {
	return func(value string) error {
		if *target = strings.TrimSpace(value); strings.EqualFold(*target, "none") {
			*target = ""
			return nil
		}
		_, port, err := net.SplitHostPort(*target)
		if _, bad := strconv.ParseUint(port, 10, 16); err != nil || bad != nil {
			return errors.New("write a host and a port, such as 127.0.0.1:9412, or none")
		}
		return nil
	}
}
