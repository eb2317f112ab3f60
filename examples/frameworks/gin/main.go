// This gin server limits each client to 10 requests a second, and reports those that keep on to xdplimit.
package main

import (
	"log"
	"net/http"
	"time"

	"github.com/gin-gonic/gin"

	"github.com/xdplimit/xdplimit/client/httplimit"
)

func main() {
	limiter, err := httplimit.New(httplimit.Config{Requests: 10, Per: time.Second, Ban: &httplimit.Ban{}})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()

	router := gin.New()
	router.Use(func(c *gin.Context) {
		if !limiter.Admit(c.Writer, c.Request) {
			c.Abort()
		}
	})
	router.GET("/", func(c *gin.Context) { c.String(http.StatusOK, "hello\n") })

	server := http.Server{Addr: "localhost:8080", Handler: router, ReadHeaderTimeout: 10 * time.Second}
	log.Print(server.ListenAndServe())
}
