//! Counts and times a running controller's own work, for `/metrics`.

use std::time::Duration;

use anyhow::Result;
use hyper::StatusCode;
use prometheus::proto::MetricFamily;
use prometheus::{
    Histogram, HistogramVec, IntCounterVec, Registry, register_histogram_vec_with_registry,
    register_histogram_with_registry, register_int_counter_vec_with_registry,
};
use vsup_model::alarm::Delivery;

#[derive(Clone)]
pub struct WorkMetrics {
    registry: Registry,
    requests: IntCounterVec,
    request_seconds: HistogramVec,
    write_seconds: Histogram,
    deliveries: IntCounterVec,
    beats: IntCounterVec,
}

impl WorkMetrics {
    pub fn new() -> Result<Self> {
        let registry = Registry::new();
        Ok(Self {
            requests: register_int_counter_vec_with_registry!(
                "vsup_intake_requests_total",
                "Requests of branches that this controller has answered.",
                &["kind", "status"],
                registry
            )?,
            request_seconds: register_histogram_vec_with_registry!(
                "vsup_intake_request_seconds",
                "How long a branch's request waited for its answer.",
                &["kind"],
                registry
            )?,
            write_seconds: register_histogram_with_registry!(
                "vsup_store_write_seconds",
                "How long the database took to store a batch of what branches have sent.",
                registry
            )?,
            deliveries: register_int_counter_vec_with_registry!(
                "vsup_deliveries_total",
                "Tries to deliver an event to a consumer.",
                &["consumer", "outcome"],
                registry
            )?,
            beats: register_int_counter_vec_with_registry!(
                "vsup_beats_total",
                "Heartbeats that have come to this controller.",
                &["carrier", "outcome"],
                registry
            )?,
            registry,
        })
    }

    pub fn answered(&self, kind: &str, status: StatusCode, took: Duration) {
        self.requests.with_label_values(&[kind, status.as_str()]).inc();
        self.request_seconds.with_label_values(&[kind]).observe(took.as_secs_f64());
    }

    pub fn beat(&self, carrier: &str, outcome: &str) {
        self.beats.with_label_values(&[carrier, outcome]).inc();
    }

    pub fn wrote(&self, took: Duration) {
        self.write_seconds.observe(took.as_secs_f64());
    }

    pub fn delivered(&self, consumer: &str, outcome: &Delivery) {
        let outcome = match outcome {
            Delivery::Accepted => "accepted",
            Delivery::Refused(_) => "refused",
            Delivery::Failed(_) | Delivery::Deferred(..) => "failed",
        };
        self.deliveries.with_label_values(&[consumer, outcome]).inc();
    }

    pub fn gather(&self) -> Vec<MetricFamily> {
        self.registry.gather()
    }
}
