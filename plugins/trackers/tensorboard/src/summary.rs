//! Records as `Summary.Value` messages. The field numbers are those of TensorBoard's `.proto` files.

use roundpen_sdk::prelude::*;
use roundpen_support::proto::Message;
use roundpen_support::values;

fn tagged(tag: &str) -> Message {
    Message::new().bytes(1, tag)
}

fn for_plugin(tag: &str, plugin: &str, content: Message, tensor: Message) -> Message {
    let plugin_data = Message::new().bytes(1, plugin).bytes(2, content);
    tagged(tag).bytes(8, tensor).bytes(9, Message::new().bytes(1, plugin_data))
}

pub fn scalar(empty: Message, name: &str, value: f64) -> Message {
    empty.bytes(1, name).float(2, value as f32)
}

pub fn image(image: &Image, png: &[u8]) -> Message {
    let sizes = Message::new().integer(1, image.height.into()).integer(2, image.width.into());
    tagged(&image.name).bytes(4, sizes.integer(3, image.channels.into()).bytes(4, png))
}

pub fn histogram(
    Histogram { name, edges, counts, sum, sum_of_squares, .. }: &Histogram,
) -> Message {
    let counts = counts.iter().map(|count| *count as f64);
    let message = Message::new()
        .double(1, edges.first().copied().unwrap_or_default())
        .double(2, edges.last().copied().unwrap_or_default())
        .double(3, counts.clone().sum())
        .double(4, *sum)
        .double(5, *sum_of_squares)
        .doubles(6, edges.iter().skip(1).copied())
        .doubles(7, counts);
    tagged(name).bytes(5, message)
}

fn strings(tag: &str, shape: &[usize], cells: impl IntoIterator<Item = String>) -> Message {
    const STRING: u64 = 7;
    let dimensions = shape.iter().map(|size| Message::new().integer(1, *size as u64));
    let tensor = Message::new().integer(1, STRING).bytes(2, Message::new().each(2, dimensions));
    for_plugin(tag, "text", Message::new(), tensor.each(8, cells))
}

pub fn text(text: &Text) -> Message {
    strings(&text.name, &[1], [text.text.clone()])
}

/// The text tab shows a matrix of strings as a table.
pub fn table(Table { name, columns, rows, .. }: &Table) -> Message {
    let cell = |value: &Value| if value.is_null() { String::new() } else { values::text(value) };
    let cells = columns.iter().cloned().chain(rows.iter().flatten().map(cell));
    strings(name, &[rows.len() + 1, columns.len()], cells)
}

pub fn config(settings: &Settings) -> Message {
    let flat = values::flatten(settings);
    let shape = [flat.len(), 2];
    strings(
        "run/config",
        &shape,
        flat.into_iter().flat_map(|(key, value)| [key, values::text(value)]),
    )
}

fn hparams(name: &str, field: u32, info: Message) -> Message {
    let zero = Message::new().integer(1, 1).bytes(2, Message::new()).float(5, 0.0);
    for_plugin(&format!("_hparams_/{name}"), "hparams", Message::new().bytes(field, info), zero)
}

pub fn session_start(settings: &Settings, time: f64) -> Message {
    let entries = values::flatten(settings).into_iter().map(|(key, value)| {
        let value = match (value.as_f64(), value.as_bool()) {
            (Some(number), _) => Message::new().double(2, number),
            (_, Some(truth)) => Message::new().integer(4, truth.into()),
            _ => Message::new().bytes(3, values::text(value)),
        };
        Message::new().bytes(1, key).bytes(2, value)
    });
    hparams("session_start_info", 3, Message::new().each(1, entries).double(5, time))
}

pub fn session_end(status: Status, time: f64) -> Message {
    let status = match status {
        Status::Interrupted => 0,
        Status::Finished | Status::Stopped => 1,
        _ => 2,
    };
    hparams("session_end_info", 4, Message::new().integer(1, status).double(2, time))
}
