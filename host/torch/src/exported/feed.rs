//! Fits data to a graph's inputs: once for a set's fields, and then for each batch.

use std::ops::RangeInclusive;

use anyhow::{Context, Result, bail, ensure};
use roundpen_core::array::DType;
use roundpen_core::data::{Batch, Field};
use roundpen_core::suggest::hint;
use roundpen_graph::{Input, Size};
use tch::Tensor;

use super::guards::Shapes;
use crate::arrays::dtype_of;
use crate::pass::NamedTensors;

/// Finds, before training, all that the fields show will not fit, and gives the inputs' shapes.
/// Those that the engine supplies need no field.
pub fn check_fields(
    inputs: &[Input],
    fields: &[Field],
    is_supplied: impl Fn(&str) -> bool,
) -> Result<Shapes> {
    let mut equal = EqualSizes::default();
    let mut shapes = Vec::new();
    for input @ Input { name, .. } in inputs {
        let Some(field) = fields.iter().find(|field| field.name == *name) else {
            if is_supplied(name) {
                shapes.push(vec![None; input.shape.len()]);
                continue;
            }
            ensure!(
                !input.shape.is_empty(),
                "the model takes the number \"{name}\"; give it in the run file, under [values]"
            );
            let hint = hint(name, fields.iter().map(|field| field.name.as_str()));
            bail!(
                "the model takes \"{name}\", and the data has no tensor of that name; {hint}. \
                 Tensors are passed to forward by name"
            );
        };
        let wanted = dtype_of(input.kind).with_context(|| format!("input \"{name}\""))?;
        ensure!(
            wanted.is_float() || !field.dtype.is_float(),
            "\"{name}\" is {} in the data, but the model takes {wanted}; store it as integers, or \
             export with an example of floats",
            field.dtype
        );
        let row = field.row_shape.iter().map(|size| size.map(|size| size as i64));
        let shape: Vec<Option<i64>> = std::iter::once(None).chain(row).collect();
        let fitted = fit(input, &shape)?;
        for (dimension, (size, given)) in input.shape.iter().zip(&fitted).enumerate().skip(1) {
            ensure!(
                given.is_some() || !matches!(size, Size::Fixed(_)),
                "dimension {dimension} of \"{name}\" varies between batches, but the model takes \
                 {size} alone; name it when exporting: dynamic={{\"{name}\": {dimension}}}"
            );
        }
        equal.add(input, &fitted)?;
        shapes.push(fitted);
    }
    Ok(shapes)
}

/// The batch's tensor for each input, in the type and shape that the graph takes.
pub fn tensors(inputs: &[Input], batch: &NamedTensors) -> Result<Vec<Tensor>> {
    let mut equal = EqualSizes::default();
    let mut tensors = Vec::with_capacity(inputs.len());
    for input in inputs {
        let tensor = batch.get(&input.name)?;
        let shape: Vec<Option<i64>> = tensor.size().into_iter().map(Some).collect();
        let fitted = fit(input, &shape)?;
        equal.add(input, &fitted)?;
        let is_ready = tensor.f_kind()? == input.kind;
        let tensor =
            if is_ready { tensor.shallow_clone() } else { tensor.f_to_kind(input.kind)? };
        tensors.push(if fitted == shape {
            tensor
        } else {
            tensor.f_reshape(fitted.into_iter().flatten().collect::<Vec<_>>())?
        });
    }
    Ok(tensors)
}

/// Refuses values that converting to an input's type would change.
pub fn check_values(inputs: &[Input], batch: &Batch) -> Result<()> {
    for input in inputs {
        let (Some(array), to) = (batch.get(&input.name), dtype_of(input.kind)?) else { continue };
        let (from, range) = (array.dtype(), narrow_range(to));
        let Some(range) = range.filter(|_| from != to) else { continue };
        ensure!(
            array.to_f64().iter().all(|value| range.contains(value)),
            "\"{}\" has {from} values that do not fit the model's {to}; export with an example of {from}",
            input.name
        );
    }
    Ok(())
}

/// The values of a type that cannot hold every integer.
fn narrow_range(dtype: DType) -> Option<RangeInclusive<f64>> {
    match dtype {
        DType::Bool => Some(0.0..=1.0),
        DType::U8 => Some(0.0..=u8::MAX.into()),
        DType::I8 => Some(i8::MIN.into()..=i8::MAX.into()),
        DType::I16 => Some(i16::MIN.into()..=i16::MAX.into()),
        DType::I32 => Some(i32::MIN.into()..=i32::MAX.into()),
        _ => None,
    }
}

/// `shape` with dimensions of size 1 added or dropped, so that it is one that `input` admits.
fn fit(input: &Input, shape: &[Option<i64>]) -> Result<Vec<Option<i64>>> {
    let fitted = match shape {
        [rows, row @ ..] if shape.len() != input.shape.len() && !input.shape.is_empty() => {
            let mut sizes = row.iter().copied().filter(|&size| size != Some(1));
            let next =
                |size: &Size| if *size == Size::Fixed(1) { Some(Some(1)) } else { sizes.next() };
            let row: Option<Vec<_>> = input.shape[1..].iter().map(next).collect();
            row.filter(|_| sizes.next().is_none()).map(|row| [vec![*rows], row].concat())
        }
        _ => (shape.len() == input.shape.len()).then(|| shape.to_vec()),
    };
    let admits =
        |(size, given): (&Size, &Option<i64>)| given.is_none_or(|given| size.admits(given));
    fitted.filter(|fitted| input.shape.iter().zip(fitted).all(admits)).with_context(|| {
        let given = shape.iter().map(|size| size.map_or("any".into(), |size| size.to_string()));
        format!(
            "\"{}\" has shape [{}] in the data, but the model takes [{}]; export with an example \
             of the data's shape, and name in `dynamic` the dimensions that vary",
            input.name,
            given.collect::<Vec<_>>().join(", "),
            input.shape.iter().map(Size::to_string).collect::<Vec<_>>().join(", ")
        )
    })
}

/// The dimensions that tracing found equal, of which the graph may read only one.
#[derive(Default)]
struct EqualSizes<'a>(Vec<(&'a Size, &'a str, i64)>);

impl<'a> EqualSizes<'a> {
    fn add(&mut self, input: &'a Input, shape: &[Option<i64>]) -> Result<()> {
        for (dimension, (size, given)) in input.shape.iter().zip(shape).enumerate() {
            let (Size::Varying { .. }, &Some(given)) = (size, given) else { continue };
            match self.0.iter().find(|(other, ..)| *other == size) {
                Some((_, other, first)) => ensure!(
                    given == *first,
                    "dimension {dimension} of \"{}\" is {given}, but the model needs it to match \
                     the {first} of \"{other}\"",
                    input.name
                ),
                None => self.0.push((size, &input.name, given)),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use roundpen_core::array::Array;
    use tch::Kind;

    use super::*;

    fn varying(formula: &str, max: Option<i64>) -> Size {
        Size::Varying { formula: formula.into(), max }
    }

    fn input(name: &str, kind: Kind, row: &[Size]) -> Input {
        Input { name: name.into(), kind, shape: [&[varying("rows", None)], row].concat() }
    }

    fn field(name: &str, dtype: DType, row: &[Option<usize>]) -> Field {
        Field { name: name.into(), dtype, row_shape: row.to_vec() }
    }

    #[test]
    fn fields_fit_or_are_refused_with_the_cause() {
        let image = [input("x", Kind::Float, &[Size::Fixed(1), Size::Fixed(4)])];
        let length = [varying("length", Some(8))];
        let text = [input("x", Kind::Int64, &length), input("y", Kind::Int64, &length)];
        let ids = |name, length| field(name, DType::I32, &[length]);
        let table: [(&[Input], Vec<Field>, &str); 10] = [
            (&image, vec![field("x", DType::U8, &[Some(4)])], ""),
            (&image, vec![field("x", DType::F64, &[Some(4), Some(1), Some(1)])], ""),
            (&image, vec![field("x", DType::F32, &[Some(5)])], "takes [any, 1, 4]"),
            (&image, vec![field("x", DType::F32, &[Some(4), Some(1)])], "shape [any, 4, 1]"),
            (&image, vec![field("x", DType::F32, &[None])], "dynamic={\"x\": 2}"),
            (&image, vec![field("X", DType::F32, &[Some(4)])], "did you mean \"X\""),
            (&text, vec![ids("x", None), ids("y", None), ids("unused", Some(1))], ""),
            (&text, vec![ids("x", Some(9)), ids("y", Some(9))], "takes [any, up to 8]"),
            (&text, vec![ids("x", Some(4)), ids("y", Some(5))], "match the 4 of \"x\""),
            (&text, vec![field("x", DType::F32, &[None])], "float32 in the data"),
        ];
        for (inputs, fields, cause) in table {
            let error = check_fields(inputs, &fields, |_| false)
                .err()
                .map(|e| e.to_string())
                .unwrap_or_default();
            assert!(
                error.contains(cause) && error.is_empty() == cause.is_empty(),
                "{cause}: {error}"
            );
        }
    }

    #[test]
    fn narrowing_keeps_every_value_or_fails() {
        let inputs = [input("mask", Kind::Bool, &[Size::Fixed(1)])];
        let mask =
            &tensors(&inputs, &[("mask", Tensor::from_slice(&[1i64, 0]))].into()).unwrap()[0];
        assert_eq!((mask.kind(), mask.size()), (Kind::Bool, vec![2, 1]));

        for (kind, least, most) in [
            (Kind::Bool, 0, 1),
            (Kind::Uint8, 0, 255),
            (Kind::Int8, -128, 127),
            (Kind::Int16, -32_768, 32_767),
            (Kind::Int, -(1 << 31), (1 << 31) - 1),
        ] {
            let check = |values: [i64; 2]| {
                let tensors = vec![("x".into(), Array::from_i64(vec![2], &values).unwrap())];
                check_values(&[input("x", kind, &[])], &Batch { tensors, rows: 2 })
            };
            check([least, most]).unwrap();
            for values in [[least - 1, most], [least, most + 1]] {
                assert!(check(values).unwrap_err().to_string().contains("do not fit"));
            }
        }
    }
}
