package adaptive

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"net/url"
	"strings"

	"github.com/prometheus/common/model"

	"github.com/xdplimit/xdplimit/internal/discreet"
	"github.com/xdplimit/xdplimit/policy"
)

// maxAnswer is ample for one series.
const maxAnswer = 256 << 10

var errNoPrometheus = errors.New("the answer is not that of a Prometheus: give the URL without /api/v1")

// A queryAnswer is the body of an instant query's answer. Prometheus's own client is not used: its JSON library calls
// methods by name, which keeps the linker from dropping any unused method of the whole program.
type queryAnswer struct {
	ErrorType string `json:"errorType"`
	Data      struct {
		Type   model.ValueType `json:"resultType"`
		Result json.RawMessage `json:"result"`
	} `json:"data"`
}

// prometheusSource runs an instant query. Its errors hold no part of the URL, and no text from the server.
func prometheusSource(signal policy.Signal, transport http.RoundTripper) source {
	client := &http.Client{Transport: transport, CheckRedirect: discreet.CheckRedirect}
	endpoint, form := signal.URL.JoinPath("api/v1/query").String(), url.Values{"query": {signal.Query}}.Encode()
	return func(ctx context.Context) (float64, error) {
		request, err := http.NewRequestWithContext(ctx, http.MethodPost, endpoint, strings.NewReader(form))
		if err != nil {
			return 0, discreet.Error(err)
		}
		request.Header.Set("Content-Type", "application/x-www-form-urlencoded")
		request.Header["Idempotency-Key"] = nil // is not sent, and lets the request be retried on a fresh connection
		response, err := client.Do(request)
		if err == nil && refusesPost(response.StatusCode) {
			response.Body.Close()
			response, err = client.Do(asGet(request, form))
		}
		if err != nil {
			return 0, discreet.Error(err)
		}
		defer response.Body.Close()
		return readAnswer(response)
	}
}

// refusesPost reports the answers of a proxy that lets only GET through.
func refusesPost(status int) bool {
	return status == http.StatusForbidden || status == http.StatusMethodNotAllowed || status == http.StatusNotImplemented
}

func asGet(post *http.Request, form string) *http.Request {
	address := *post.URL
	address.RawQuery = strings.TrimPrefix(address.RawQuery+"&"+form, "&")
	return (&http.Request{Method: http.MethodGet, URL: &address}).WithContext(post.Context())
}

func readAnswer(response *http.Response) (float64, error) {
	body, err := io.ReadAll(io.LimitReader(response.Body, maxAnswer+1))
	if err != nil {
		return 0, discreet.Error(err)
	}
	var answer queryAnswer
	err = json.Unmarshal(body, &answer)
	switch status := response.StatusCode; {
	case answer.ErrorType == "bad_data" || answer.ErrorType == "execution":
		return 0, errors.New("the server rejects the query: try it in Prometheus's own console")
	case status != http.StatusOK:
		return 0, fmt.Errorf("the server answered %d %s", status, http.StatusText(status))
	case len(body) > maxAnswer:
		return 0, errors.New("the answer is far too large for one series: aggregate the query, as with max()")
	case err != nil:
		return 0, errNoPrometheus
	}
	return answer.oneNumber()
}

func (a queryAnswer) oneNumber() (float64, error) {
	var number float64
	switch a.Data.Type {
	case model.ValNone:
		return 0, errNoPrometheus
	case model.ValScalar:
		var value model.Scalar
		if json.Unmarshal(a.Data.Result, &value) != nil {
			return 0, errNoPrometheus
		}
		number = float64(value.Value)
	case model.ValVector:
		var value model.Vector
		if json.Unmarshal(a.Data.Result, &value) != nil {
			return 0, errNoPrometheus
		}
		switch {
		case len(value) == 0:
			return 0, errors.New("the query gives no series")
		case len(value) > 1:
			return 0, fmt.Errorf("the query gives %d series: aggregate them, as with max()", len(value))
		case value[0] == nil || value[0].Histogram != nil:
			return 0, errors.New("the query gives no number: take one from a histogram with histogram_quantile()")
		}
		number = float64(value[0].Value)
	default:
		return 0, errors.New("the query gives a range, not a number: apply a function such as rate()")
	}
	if math.IsNaN(number) || math.IsInf(number, 0) {
		return 0, fmt.Errorf("the query gives %v", number)
	}
	return number, nil
}
