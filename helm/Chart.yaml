apiVersion: v2
name: redoubt
description: Replays TiCDC redo logs into MySQL, MariaDB or TiDB, up to an exact, consistent point
type: application
version: 0.1.0
appVersion: 0.1.0
# gRPC probes and a CronJob's time zone are stable from here on, and podFailurePolicy is on by default.
kubeVersion: ">=1.27.0-0"
keywords: [tidb, ticdc, mysql, disaster-recovery]
