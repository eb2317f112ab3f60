// Package client talks to a running xdplimit agent over its Unix socket. Its types are the API's JSON.
//
// It depends on the standard library alone, so that any program can afford to import it.
package client

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"net"
	"net/http"
	"net/url"
	"syscall"
	"time"
)

// DefaultSocket is where the agent listens unless it is told otherwise.
const DefaultSocket = "/run/xdplimit/agent.sock"

// ErrNoAgent means that nothing listens on the socket. A filter may be in force all the same.
var ErrNoAgent = errors.New("no agent is running")

// Client is safe for concurrent use. Its calls last until the agent answers or their context ends.
// When the agent turns a request down, the error is an [*Error].
type Client struct {
	socket string
	http   *http.Client
}

// New returns a client of the agent at socket. It connects on first use.
func New(socket string) *Client {
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", socket)
	}
	transport := &http.Transport{DialContext: dial, IdleConnTimeout: 10 * time.Second}
	return &Client{socket: socket, http: &http.Client{Transport: transport}}
}

// Close releases the connections that are kept for the next call.
func (c *Client) Close() { c.http.CloseIdleConnections() }

// Empty is the body of a request or an answer that has nothing to say.
type Empty struct{}

func post[Result, Request any](ctx context.Context, c *Client, path string, request Request) (Result, error) {
	body, err := json.Marshal(request)
	if err != nil {
		var none Result
		return none, fmt.Errorf("encode the request: %w", err)
	}
	return call[Result](ctx, c, http.MethodPost, path, body)
}

func call[Result any](ctx context.Context, c *Client, method, path string, body []byte) (Result, error) {
	var result Result
	response, err := c.send(ctx, method, path, body)
	if err != nil {
		return result, err
	}
	defer response.Body.Close()
	return result, unreadable(json.NewDecoder(response.Body).Decode(&result))
}

// list yields the elements of a JSON array as they arrive. An array that is cut off ends in an error.
func list[Item any](ctx context.Context, c *Client, path string) iter.Seq2[Item, error] {
	return func(yield func(Item, error) bool) {
		var none Item
		response, err := c.send(ctx, http.MethodGet, path, nil)
		if err != nil {
			yield(none, err)
			return
		}
		defer response.Body.Close()

		decoder := json.NewDecoder(response.Body)
		_, err = decoder.Token()
		for err == nil && decoder.More() {
			var item Item
			if err = decoder.Decode(&item); err == nil && !yield(item, nil) {
				return
			}
		}
		if err == nil {
			_, err = decoder.Token()
		}
		if err != nil {
			yield(none, unreadable(err))
		}
	}
}

func unreadable(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("read the agent's answer: %w", err)
}

// send returns a successful response, whose body the caller closes.
func (c *Client) send(ctx context.Context, method, path string, body []byte) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, "http://agent"+path, bytes.NewReader(body))
	if err != nil {
		return nil, fmt.Errorf("build the request: %w", err)
	}
	request.Header.Set("Content-Type", "application/json")
	response, err := c.http.Do(request)
	if err != nil {
		return nil, c.unreachable(err)
	}
	if response.StatusCode == http.StatusOK {
		return response, nil
	}
	defer response.Body.Close()
	var refusal Error
	if err := json.NewDecoder(response.Body).Decode(&refusal); err != nil || refusal.Message == "" {
		return nil, fmt.Errorf("the agent answered %s to %s: it may be of another version; restart it", response.Status, path)
	}
	return nil, &refusal
}

func (c *Client) unreachable(err error) error {
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ECONNREFUSED):
		return fmt.Errorf("%w at %s: start one with `xdplimit run`, or name its socket with --socket", ErrNoAgent, c.socket)
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("connect to %s: %w: run this as root, with sudo", c.socket, fs.ErrPermission)
	}
	if wrapped, ok := errors.AsType[*url.Error](err); ok {
		err = wrapped.Err // the URL is made up, and would only confuse
	}
	return fmt.Errorf("no answer from the agent at %s: %w", c.socket, err)
}
