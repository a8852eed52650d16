// The OpenTelemetry Collector's own OTLP receiver, listening for gRPC on the address given.
// It prints each batch of traces or metrics as one line of OTLP JSON.
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"go.opentelemetry.io/collector/component/componenttest"
	"go.opentelemetry.io/collector/confmap"
	"go.opentelemetry.io/collector/consumer"
	"go.opentelemetry.io/collector/pdata/pmetric"
	"go.opentelemetry.io/collector/pdata/ptrace"
	"go.opentelemetry.io/collector/receiver/otlpreceiver"
	"go.opentelemetry.io/collector/receiver/receivertest"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func printLine(line []byte, err error) error {
	fmt.Printf("%s\n", line)
	return err
}

func main() {
	ctx, factory := context.Background(), otlpreceiver.NewFactory()
	config, settings := factory.CreateDefaultConfig(), receivertest.NewNopSettings(factory.Type())
	check(confmap.NewFromStringMap(map[string]any{"protocols::grpc::endpoint": os.Args[1]}).Unmarshal(config))

	traces := must(consumer.NewTraces(func(_ context.Context, batch ptrace.Traces) error {
		return printLine((&ptrace.JSONMarshaler{}).MarshalTraces(batch))
	}))
	metrics := must(consumer.NewMetrics(func(_ context.Context, batch pmetric.Metrics) error {
		return printLine((&pmetric.JSONMarshaler{}).MarshalMetrics(batch))
	}))
	// Both calls return one shared receiver.
	must(factory.CreateTraces(ctx, settings, config, traces))
	check(must(factory.CreateMetrics(ctx, settings, config, metrics)).Start(ctx, componenttest.NewNopHost()))
	select {}
}
