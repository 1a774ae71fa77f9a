//! Records as ClearML's events and hyperparameters.

use roundpen_sdk::prelude::*;
use roundpen_support::Names;
use roundpen_support::live::Outbox;
use roundpen_support::values::{self, milliseconds};

/// A request may have 15 MiB.
const MAX_REQUEST_BYTES: usize = 15_000_000;
const MAX_EVENT_BYTES: usize = 4_000_000;

/// The events that wait to be sent, without their `task`.
#[derive(Default, Serialize, Deserialize)]
pub struct Events {
    pub outbox: Outbox<10_000, MAX_REQUEST_BYTES>,
    names: Names,
}

impl Events {
    /// A name as `CHART/CURVE`: `train/loss` is the curve `loss` of the chart `train`.
    pub fn series(&mut self, name: &str) -> String {
        let clean = |name: &str| match name.rsplit_once('/') {
            Some((chart, curve)) if !chart.is_empty() && !curve.is_empty() => name.to_owned(),
            _ => format!("{0}/{0}", name.replace('/', "_")),
        };
        self.names.get(name, clean).into()
    }

    pub fn scalar(&mut self, at: At, name: &str, value: f64) {
        if value.is_finite() {
            let event = json!({"type": "training_stats_scalar", "value": value});
            let event = with_series(event, at, &self.series(name));
            return self.outbox.push(event);
        }
        // The server would draw it as 0.
        log::INFO
            .once("ClearML's charts cannot show NaN or infinity; its console has those values");
        self.log(at, "warning", name, &values::text(&json_number(value)));
    }

    /// The console is ClearML's only place for text.
    pub fn log(&mut self, at: At, level: &str, name: &str, text: &str) {
        let message = format!("{name}, step {}: {text}", at.step);
        let event = json!({
            "type": "log", "level": level, "worker": "roundpen", "msg": message,
            "timestamp": milliseconds(at),
        });
        self.push_if_it_fits(name, &event);
    }

    pub fn histogram(&mut self, at: At, Histogram { name, edges, counts, .. }: &Histogram) {
        let (middles, widths): (Vec<f64>, Vec<f64>) =
            edges.windows(2).map(|bin| (bin[0].midpoint(bin[1]), bin[1] - bin[0])).unzip();
        self.plot(at, name, json!({"type": "bar", "x": middles, "y": counts, "width": widths}));
    }

    pub fn table(&mut self, at: At, Table { name, columns, rows, .. }: &Table) {
        let column = |index| rows.iter().map(|row| row.get(index)).collect::<Vec<_>>();
        let cells: Vec<_> = (0..columns.len()).map(column).collect();
        let table =
            json!({"type": "table", "header": {"values": columns}, "cells": {"values": cells}});
        self.plot(at, name, table);
    }

    fn plot(&mut self, at: At, name: &str, trace: Value) {
        let figure = json!({"data": [trace], "layout": {"title": name}});
        let event = json!({"type": "plot", "plot_str": figure.to_string()});
        let event = with_series(event, at, &self.series(name));
        self.push_if_it_fits(name, &event);
    }

    fn push_if_it_fits(&mut self, name: &str, event: &Value) {
        let event = event.to_string();
        if event.len() <= MAX_EVENT_BYTES {
            self.outbox.push(event);
        } else {
            log::WARN.once(format!("\"{name:.100}\" is left out: it has more than 4 MB"));
        }
    }
}

/// An event with its step and its [series](Events::series).
pub fn with_series(mut event: Value, at: At, series: &str) -> Value {
    let (chart, curve) = series.rsplit_once('/').unwrap_or((series, series));
    (event["metric"], event["variant"]) = (chart.into(), curve.into());
    (event["iter"], event["timestamp"]) = (at.step.into(), milliseconds(at).into());
    event
}

/// A value is a string, with the type and the spelling that ClearML's Python client gives it.
pub fn hyperparameter(name: &str, value: &Value) -> Value {
    let (kind, text) = match value {
        Value::Bool(value) => ("bool", if *value { "True" } else { "False" }.into()),
        Value::Number(number) => {
            (if number.is_f64() { "float" } else { "int" }, number.to_string())
        }
        Value::String(text) => ("str", text.clone()),
        other => ("list", other.to_string()),
    };
    json!({"section": "General", "name": name, "value": text, "type": kind})
}
