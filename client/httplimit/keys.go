package httplimit

import (
	"net/http"
	"net/netip"
	"path"
)

// KeyFunc names the bucket of a request that came from client. Only a hash of the name is kept.
type KeyFunc func(r *http.Request, client netip.Prefix) string

// ByRoute gives all clients of a route one bucket. The route is the pattern that matched if the limiter is inside an
// [http.ServeMux], and otherwise the path.
func ByRoute(r *http.Request, _ netip.Prefix) string {
	if r.Pattern != "" {
		return r.Pattern
	}
	return path.Clean(r.URL.Path)
}

// ByClientAndRoute gives each client a bucket for each route.
func ByClientAndRoute(r *http.Request, client netip.Prefix) string {
	return client.String() + " " + ByRoute(r, client)
}

// ByHeader gives each value of a header, such as an API key, a bucket. Requests without it are limited by client.
// A client can make values up, so check them first, or put a limit by client in front.
func ByHeader(name string) KeyFunc {
	return func(r *http.Request, client netip.Prefix) string {
		if value := r.Header.Get(name); value != "" {
			return "=" + value // no value can pose as a client
		}
		return client.String()
	}
}
