package rig

import (
	"io"
	"net/http"
	"regexp"
	"time"
)

// The address follows the message in a text log, and precedes it in JSON.
var serving = regexp.MustCompile(`(?:msg="serving metrics" address=|\{"address":)"(127\.0\.0\.1:\d+)"`)

// Endpoint is a plugin's HTTP server.
type Endpoint string

// EndpointOf waits for a plugin to log the loopback port that it serves on.
func EndpointOf(plugin *Job) (Endpoint, error) {
	var match []string
	if err := Eventually("the plugin serves metrics", func() bool {
		match = serving.FindStringSubmatch(plugin.Log.String())
		return match != nil
	}); err != nil {
		return "", err
	}
	return Endpoint("http://" + match[1]), nil
}

// Get returns the status and the body of a path.
func (e Endpoint) Get(path string) (int, string, error) {
	response, err := (&http.Client{Timeout: time.Minute}).Get(string(e) + path)
	if err != nil {
		return 0, "", err
	}
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	return response.StatusCode, string(body), err
}
