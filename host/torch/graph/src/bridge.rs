//! The calls into C++: finding an operator, calling it, and autocast regions.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::{NonNull, null_mut};

use anyhow::{Context, Result, anyhow, bail};
use tch::{Device, Kind, Tensor};

use crate::number::Number;
use crate::value::Value;

#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    None,
    Default,
    Tensor,
    Int,
    Float,
    Bool,
    Complex,
    String,
    /// The device of the run, whatever the graph was traced on.
    Device,
    /// The number in the next token, as a tensor.
    Wrapped,
    Tensors,
    OptionalTensors,
    Ints,
    Floats,
    Bools,
    Scalars,
    Strings,
}

/// One piece of a flat argument list. A list's token is followed by its items.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Token {
    tag: Tag,
    word: i64,
    real: f64,
}

impl Token {
    pub fn bare(tag: Tag) -> Self {
        Self::list(tag, 0)
    }

    pub fn list(tag: Tag, length: usize) -> Self {
        Self { tag, word: length as i64, real: 0.0 }
    }

    pub fn number(number: Number) -> Self {
        match number {
            Number::Int(word) => Self { tag: Tag::Int, word, real: 0.0 },
            Number::Float(real) => Self { tag: Tag::Float, word: 0, real },
            Number::Bool(flag) => Self { tag: Tag::Bool, word: flag.into(), real: 0.0 },
        }
    }

    pub fn complex(real: f64, imaginary: f64) -> Self {
        Self { tag: Tag::Complex, word: imaginary.to_bits() as i64, real }
    }

    pub fn tensor(tensor: &Tensor) -> Self {
        Self { tag: Tag::Tensor, word: tensor.as_ptr() as i64, real: 0.0 }
    }

    pub fn string(text: &CStr) -> Self {
        Self { tag: Tag::String, word: text.as_ptr() as i64, real: 0.0 }
    }
}

/// The settings of a `torch.autocast` block; a negative one leaves that setting as it is.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Autocast {
    pub enabled: bool,
    pub cache: i8,
    pub dtype: i8,
}

type Receive = unsafe extern "C" fn(sink: *mut c_void, token: Token);

unsafe extern "C" {
    fn roundpen_graph_find(
        name: *const c_char,
        overload: *const c_char,
        found: *mut *mut c_void,
        description: *mut *mut c_char,
    ) -> *mut c_char;
    fn roundpen_graph_release(op: *mut c_void);
    fn roundpen_graph_call(
        op: *const c_void,
        tokens: *const Token,
        device: i32,
        receive: Receive,
        sink: *mut c_void,
    ) -> *mut c_char;
    fn roundpen_graph_swap_autocast(
        device: i32,
        settings: *mut Autocast,
        entering: bool,
    ) -> *mut c_char;
    fn roundpen_graph_free(text: *mut c_char);
}

/// One parameter of an operator's schema.
#[derive(Debug)]
pub struct Parameter {
    pub name: String,
    /// As a schema spells it: `Tensor?`, `SymInt[]`.
    pub kind: String,
    /// The N of `int[N]`, or 0.
    pub length: usize,
    pub has_default: bool,
    /// Whether a result may share the argument's memory.
    pub aliased: bool,
    pub written: bool,
}

/// An operator of the dispatcher.
#[derive(Debug)]
pub struct Operator {
    handle: NonNull<c_void>,
    pub parameters: Vec<Parameter>,
    pub has_results: bool,
}

impl Operator {
    /// Looks up a name such as `aten::add` with an overload such as `Tensor`.
    pub fn find(name: &str, overload: &str) -> Result<Option<Self>> {
        let (name, overload) = (CString::new(name)?, CString::new(overload)?);
        let (mut found, mut description) = (null_mut(), null_mut());
        // SAFETY: the strings end in NUL, the other pointers are to locals, and the texts that come
        // back are the bridge's.
        let description = unsafe {
            let (name, overload) = (name.as_ptr(), overload.as_ptr());
            check(roundpen_graph_find(name, overload, &mut found, &mut description))?;
            take_text(description).unwrap_or_default()
        };
        let Some(handle) = NonNull::new(found) else { return Ok(None) };
        let mut lines = description.lines();
        let has_results = lines.next() != Some("0");
        let mut operator = Self { handle, parameters: Vec::new(), has_results };
        for line in lines {
            operator.parameters.push(parameter(line).context("its schema is unreadable")?);
        }
        Ok(Some(operator))
    }

    /// Calls the operator and appends its results, with lists flattened.
    ///
    /// # Safety
    ///
    /// `tokens` holds one whole argument for each parameter, and the tensors and strings that they
    /// point to are alive.
    pub unsafe fn call(
        &self,
        tokens: &[Token],
        device: Device,
        results: &mut Vec<Value<'_>>,
    ) -> Result<()> {
        let (op, sink) = (self.handle.as_ptr(), std::ptr::from_mut(results).cast());
        let device = device_code(device)?;
        // SAFETY: the caller vouches for the tokens, and `sink` is what `receive` takes it for.
        unsafe { check(roundpen_graph_call(op, tokens.as_ptr(), device, receive, sink)) }
    }
}

impl Drop for Operator {
    fn drop(&mut self) {
        // SAFETY: the handle came from `roundpen_graph_find`, and has this one owner.
        unsafe { roundpen_graph_release(self.handle.as_ptr()) }
    }
}

impl Autocast {
    pub const OFF: Self = Self { enabled: false, cache: -1, dtype: -1 };

    /// Runs `body` under these settings, then puts back the thread's own, which `body` is given.
    pub fn around<T>(mut self, device: Device, body: impl FnOnce(Self) -> Result<T>) -> Result<T> {
        let device = device_code(device)?;
        // SAFETY: `self` is laid out as the bridge's `Autocast`.
        unsafe { check(roundpen_graph_swap_autocast(device, &mut self, true))? };
        let result = body(self);
        // SAFETY: as above.
        unsafe { check(roundpen_graph_swap_autocast(device, &mut self, false))? };
        result
    }
}

/// A new vector of `length` elements, whose bytes `read` fills in.
pub fn filled(
    length: usize,
    kind: Kind,
    read: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<Tensor> {
    let tensor = Tensor::f_zeros([i64::try_from(length)?], (kind, Device::Cpu))?;
    if length > 0 {
        let bytes = length * kind.elt_size_in_bytes();
        // SAFETY: the new tensor is contiguous, on the CPU, zeroed, this long and not yet shared.
        read(unsafe { std::slice::from_raw_parts_mut(tensor.data_ptr().cast(), bytes) })?;
    }
    Ok(tensor)
}

fn parameter(line: &str) -> Option<Parameter> {
    let [name, kind, length, flags] = line.split('\t').collect::<Vec<_>>().try_into().ok()?;
    Some(Parameter {
        name: name.into(),
        kind: kind.into(),
        length: length.parse().ok()?,
        has_default: flags.contains('d'),
        aliased: flags.contains('a'),
        written: flags.contains('w'),
    })
}

fn device_code(device: Device) -> Result<i32> {
    match device {
        Device::Cpu => Ok(-1),
        Device::Cuda(index) => Ok(index.try_into()?),
        other => bail!("graphs run on the CPU and on CUDA, not on {other:?}"),
    }
}

unsafe extern "C" fn receive(sink: *mut c_void, token: Token) {
    let value = match token.tag {
        // SAFETY: the bridge hands over a new `at::Tensor`, which is what tch owns and deletes.
        Tag::Tensor => Value::Tensor(unsafe { Tensor::from_ptr(token.word as *mut _) }),
        Tag::Int => Value::Number(Number::Int(token.word)),
        Tag::Float => Value::Number(Number::Float(token.real)),
        Tag::Bool => Value::Number(Number::Bool(token.word != 0)),
        _ => Value::None,
    };
    // SAFETY: `sink` is the vector that `Operator::call` holds exclusively.
    unsafe { (*sink.cast::<Vec<Value>>()).push(value) }
}

/// # Safety
///
/// `text` is null, or came from the bridge and is not used again.
unsafe fn take_text(text: *mut c_char) -> Option<String> {
    // SAFETY: the bridge's texts end in NUL and are its own to free.
    (!text.is_null()).then(|| unsafe {
        let copy = CStr::from_ptr(text).to_string_lossy().into_owned();
        roundpen_graph_free(text);
        copy
    })
}

/// # Safety
///
/// As for [`take_text`].
unsafe fn check(error: *mut c_char) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { take_text(error) }.map_or(Ok(()), |message| Err(anyhow!("{}", message.trim_end())))
}
