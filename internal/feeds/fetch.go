package feeds

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	"github.com/xdplimit/xdplimit/policy"
	"github.com/xdplimit/xdplimit/policy/blocklist"
)

const (
	answerTimeout   = 30 * time.Second // for each of connecting, the TLS handshake and the headers
	downloadTimeout = 5 * time.Minute
	maxRedirects    = 5
	maxHeaderBytes  = 64 << 10
)

var (
	errNotModified = errors.New("not modified")
	errRedirects   = fmt.Errorf("the server redirects more than %d times", maxRedirects)
	errDowngrade   = errors.New("the server redirects from https to plain http")
	errCutOff      = errors.New("the answer is cut off")
)

// fetcher downloads lists. Its errors hold no part of a URL but the safe name, and no text from the server.
type fetcher struct{ client *http.Client }

func newFetcher() fetcher {
	return fetcher{&http.Client{
		Timeout:       downloadTimeout,
		CheckRedirect: checkRedirect,
		Transport: &http.Transport{
			Proxy:                  http.ProxyFromEnvironment,
			DialContext:            (&net.Dialer{Timeout: answerTimeout}).DialContext,
			TLSHandshakeTimeout:    answerTimeout,
			ResponseHeaderTimeout:  answerTimeout,
			MaxResponseHeaderBytes: maxHeaderBytes,
			ForceAttemptHTTP2:      true,
			DisableKeepAlives:      true,
		},
	}}
}

func checkRedirect(next *http.Request, via []*http.Request) error {
	next.Header.Del("Referer") // it would hand a token in the query to the next host
	switch {
	case len(via) > maxRedirects:
		return errRedirects
	case via[len(via)-1].URL.Scheme == "https" && next.URL.Scheme != "https":
		return errDowngrade
	}
	return nil
}

// fetch returns a good copy of spec, staged for c, or errNotModified if the known one is current.
func (f fetcher) fetch(ctx context.Context, spec policy.Source, known validators, c cache) (*download, error) {
	response, err := f.get(ctx, spec, known)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", spec, discreet(err))
	}
	defer response.Body.Close()
	switch code := response.StatusCode; {
	case code == http.StatusNotModified && known != validators{}:
		return nil, errNotModified
	case code != http.StatusOK:
		return nil, fmt.Errorf("%s: the server answered %d %s", spec, code, http.StatusText(code))
	case response.ContentLength > blocklist.MaxBytes:
		return nil, fmt.Errorf("%s: %w", spec, blocklist.ErrTooManyBytes)
	}

	v := validators{response.Header.Get("ETag"), response.Header.Get("Last-Modified")}
	staged := c.stage(spec, v)
	d, err := readDownload(io.TeeReader(discreetReader{response.Body}, staged), spec.String(), v)
	if err == nil && d.list.OpenEnded && !isFramed(response) {
		// Cut short, 192.0.2.0/24 is the valid 192.0.2.0/2.
		err = fmt.Errorf("%s: %w, or may be: it states no length, and stops within a line", spec, errCutOff)
	}
	if err != nil {
		staged.discard()
		return nil, err
	}
	staged.finish()
	d.staged = staged
	return d, nil
}

func (f fetcher) get(ctx context.Context, spec policy.Source, known validators) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, spec.URL.String(), nil)
	if err != nil {
		return nil, err
	}
	request.Header.Set("User-Agent", "xdplimit")
	if known.ETag != "" {
		request.Header.Set("If-None-Match", known.ETag)
	} else if known.LastModified != "" {
		request.Header.Set("If-Modified-Since", known.LastModified)
	}
	return f.client.Do(request)
}

// isFramed reports whether reading the body would fail if it were cut off.
func isFramed(r *http.Response) bool {
	return r.ContentLength >= 0 || len(r.TransferEncoding) > 0 || r.Uncompressed || r.ProtoMajor >= 2
}

// discreet returns the part of an error from net/http that is sure to hold no credentials.
// The rest quotes URLs, Location headers and whatever else the server sent.
func discreet(err error) error {
	for _, plain := range []error{errRedirects, errDowngrade, http.ErrSchemeMismatch, context.Canceled} {
		if errors.Is(err, plain) {
			return plain
		}
	}
	if network, ok := errors.AsType[*net.OpError](err); ok {
		return fmt.Errorf("%s: %w", network.Op, network.Err) // without the local port, which differs each time
	}
	if certificate, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return certificate
	}
	if network, ok := errors.AsType[net.Error](err); ok && network.Timeout() {
		return errors.New("the server took too long")
	}
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return errCutOff
	}
	return errors.New("the server's answer is not valid HTTP")
}

type discreetReader struct{ body io.Reader }

func (r discreetReader) Read(p []byte) (int, error) {
	n, err := r.body.Read(p)
	if err != nil && err != io.EOF { //nolint:errorlint // a wrapped EOF is no clean end
		err = discreet(err)
	}
	return n, err
}
