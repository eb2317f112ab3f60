package adaptive

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/api"
	v1 "github.com/prometheus/client_golang/api/prometheus/v1"
	"github.com/prometheus/common/model"

	"github.com/xdplimit/xdplimit/internal/discreet"
	"github.com/xdplimit/xdplimit/policy"
)

// maxAnswer is ample for one series.
const maxAnswer = 256 << 10

// prometheusSource runs an instant query. Its errors hold no part of the URL, and no text from the server.
func prometheusSource(signal policy.Signal, transport http.RoundTripper) source {
	return func(ctx context.Context) (float64, error) {
		exchange := &exchange{transport: transport}
		client, err := api.NewClient(api.Config{
			Address: signal.URL.String(),
			Client:  &http.Client{Transport: exchange, CheckRedirect: discreet.CheckRedirect},
		})
		if err != nil {
			return 0, discreet.Error(err)
		}
		value, _, _, err := v1.NewAPI(client).Query(ctx, signal.Query, time.Time{}) // at the server's own time
		if err != nil {
			return 0, exchange.explain(err)
		}
		return oneNumber(value)
	}
}

// An exchange is one query's requests. It bounds each answer, and keeps the status of the last.
type exchange struct {
	transport http.RoundTripper
	status    int
}

func (e *exchange) RoundTrip(request *http.Request) (*http.Response, error) {
	e.status = 0
	response, err := e.transport.RoundTrip(request)
	if err == nil {
		e.status, response.Body = response.StatusCode, http.MaxBytesReader(nil, response.Body, maxAnswer)
	}
	return response, err
}

func (e *exchange) explain(err error) error {
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return errors.New("the answer is far too large for one series: aggregate the query, as with max()")
	}
	refusal, answered := errors.AsType[*v1.Error](err)
	switch {
	case answered && (refusal.Type == v1.ErrBadData || refusal.Type == v1.ErrExec):
		return errors.New("the server rejects the query: try it in Prometheus's own console")
	case answered && e.status != http.StatusOK:
		return fmt.Errorf("the server answered %d %s", e.status, http.StatusText(e.status))
	case e.status == http.StatusOK && !errors.Is(err, context.DeadlineExceeded):
		return errors.New("the answer is not that of a Prometheus: give the URL without /api/v1")
	}
	return discreet.Error(err)
}

func oneNumber(value model.Value) (float64, error) {
	var number float64
	switch value := value.(type) {
	case *model.Scalar:
		number = float64(value.Value)
	case model.Vector:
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
