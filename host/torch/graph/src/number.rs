//! Python's arithmetic, which graphs use on dynamic sizes.

use std::cmp::Ordering;

use anyhow::{Context, Result};

/// A Python number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    Int(i64),
    Float(f64),
    Bool(bool),
}

use Number::{Bool, Float, Int};

impl Number {
    pub fn int(self) -> Option<i64> {
        match self {
            Int(n) => Some(n),
            Bool(flag) => Some(flag.into()),
            Float(_) => None,
        }
    }

    pub fn float(self) -> f64 {
        match self {
            Int(n) => n as f64,
            Bool(flag) => u8::from(flag).into(),
            Float(x) => x,
        }
    }

    pub fn is_true(self) -> bool {
        self.float() != 0.0
    }
}

/// A function of numbers. `None` stands for what Python would raise or a 64-bit integer overflows.
#[derive(Clone, Copy, Debug)]
pub enum Function {
    Unary(fn(Number) -> Option<Number>),
    Binary(fn(Number, Number) -> Option<Number>),
    Choice,
}

impl Function {
    /// The function that a node's target names.
    pub fn named(target: &str) -> Option<Self> {
        use Function::{Binary, Unary};
        Some(match target {
            "_operator.add" => Binary(|a, b| int_or_float(a, b, i64::checked_add, |x, y| x + y)),
            "_operator.sub" => Binary(|a, b| int_or_float(a, b, i64::checked_sub, |x, y| x - y)),
            "_operator.mul" => Binary(|a, b| int_or_float(a, b, i64::checked_mul, |x, y| x * y)),
            "_operator.truediv" => Binary(|a, b| b.is_true().then(|| Float(a.float() / b.float()))),
            "_operator.floordiv" => Binary(|a, b| Some(divide(a, b)?.0)),
            "_operator.mod" => Binary(|a, b| Some(divide(a, b)?.1)),
            "_operator.pow" => Binary(power),
            "_operator.lshift" => Binary(|a, b| a.int()?.checked_mul(two_to(b)?).map(Int)),
            "_operator.rshift" => Binary(|a, b| Some(Int(a.int()?.div_euclid(two_to(b)?)))),
            "_operator.and_" => Binary(|a, b| bitwise(a, b, |x, y| x & y)),
            "_operator.or_" => Binary(|a, b| bitwise(a, b, |x, y| x | y)),
            "_operator.eq" => Binary(|a, b| Some(Bool(compare(a, b, Ordering::is_eq)))),
            "_operator.ne" => Binary(|a, b| Some(Bool(!compare(a, b, Ordering::is_eq)))),
            "_operator.lt" => Binary(|a, b| Some(Bool(compare(a, b, Ordering::is_lt)))),
            "_operator.le" => Binary(|a, b| Some(Bool(compare(a, b, Ordering::is_le)))),
            "_operator.gt" => Binary(|a, b| Some(Bool(compare(a, b, Ordering::is_gt)))),
            "_operator.ge" => Binary(|a, b| Some(Bool(compare(a, b, Ordering::is_ge)))),
            "torch.sym_max" => Binary(|a, b| int_or_float(a, b, |x, y| Some(x.max(y)), f64::max)),
            "torch.sym_min" => Binary(|a, b| int_or_float(a, b, |x, y| Some(x.min(y)), f64::min)),
            "_operator.neg" => Unary(|a| int_or_float(a, Int(-1), i64::checked_mul, |x, y| x * y)),
            "_operator.pos" => Unary(Some),
            "math.trunc" | "torch.sym_int" => Unary(truncate),
            "math.floor" => Unary(|a| truncate(a.int().map_or(Float(a.float().floor()), Int))),
            "math.ceil" => Unary(|a| truncate(a.int().map_or(Float(a.float().ceil()), Int))),
            "torch.sym_float" => Unary(|a| Some(Float(a.float()))),
            "torch.sym_not" => Unary(|a| Some(Bool(!a.is_true()))),
            "torch.sym_sqrt" | "torch._sym_sqrt" => Unary(|a| Some(Float(a.float().sqrt()))),
            "torch.sym_ite" => Self::Choice,
            _ => return None,
        })
    }

    pub fn arity(self) -> usize {
        match self {
            Self::Unary(_) => 1,
            Self::Binary(_) => 2,
            Self::Choice => 3,
        }
    }

    pub fn apply(self, numbers: &[Number]) -> Result<Number> {
        match (self, numbers) {
            (Self::Unary(function), &[a]) => function(a),
            (Self::Binary(function), &[a, b]) => function(a, b),
            (Self::Choice, &[test, yes, no]) => Some(if test.is_true() { yes } else { no }),
            _ => None,
        }
        .with_context(|| format!("it has no value for {numbers:?}"))
    }
}

fn int_or_float(
    a: Number,
    b: Number,
    ints: fn(i64, i64) -> Option<i64>,
    floats: fn(f64, f64) -> f64,
) -> Option<Number> {
    match a.int().zip(b.int()) {
        Some((a, b)) => ints(a, b).map(Int),
        None => Some(Float(floats(a.float(), b.float()))),
    }
}

fn compare(a: Number, b: Number, test: fn(Ordering) -> bool) -> bool {
    match a.int().zip(b.int()) {
        Some((a, b)) => test(a.cmp(&b)),
        None => a.float().partial_cmp(&b.float()).is_some_and(test),
    }
}

/// Python's `divmod`: the quotient rounds down, and the remainder has the divisor's sign.
fn divide(a: Number, b: Number) -> Option<(Number, Number)> {
    if let Some((a, b)) = a.int().zip(b.int()) {
        let (quotient, rest) = (a.checked_div(b)?, a.checked_rem(b)?);
        let lower = i64::from(rest != 0 && (rest < 0) != (b < 0));
        return Some((Int(quotient - lower), Int(rest + lower * b)));
    }
    let (a, b) = (a.float(), b.float());
    let rest = a % b;
    let rest = if rest != 0.0 && (rest < 0.0) != (b < 0.0) { rest + b } else { rest };
    (b != 0.0).then(|| (Float(((a - rest) / b).round()), Float(rest)))
}

fn power(a: Number, b: Number) -> Option<Number> {
    match a.int().zip(b.int()) {
        Some((base, exponent @ 0..)) => base.checked_pow(exponent.try_into().ok()?).map(Int),
        _ => Some(Float(a.float().powf(b.float()))),
    }
}

fn two_to(exponent: Number) -> Option<i64> {
    2_i64.checked_pow(exponent.int()?.try_into().ok()?)
}

fn bitwise(a: Number, b: Number, function: fn(i64, i64) -> i64) -> Option<Number> {
    let bits = function(a.int()?, b.int()?);
    Some(if matches!((a, b), (Bool(_), Bool(_))) { Bool(bits != 0) } else { Int(bits) })
}

fn truncate(a: Number) -> Option<Number> {
    a.int().or_else(|| (a.float().abs() < i64::MAX as f64).then(|| a.float() as i64)).map(Int)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_are_pythons() {
        let table: &[(&str, &[Number], Option<Number>)] = &[
            ("_operator.floordiv", &[Int(-7), Int(2)], Some(Int(-4))),
            ("_operator.floordiv", &[Float(7.5), Int(-2)], Some(Float(-4.0))),
            ("_operator.floordiv", &[Int(1), Int(0)], None),
            ("_operator.mod", &[Int(-7), Int(2)], Some(Int(1))),
            ("_operator.mod", &[Int(7), Int(-2)], Some(Int(-1))),
            ("_operator.truediv", &[Int(1), Int(4)], Some(Float(0.25))),
            ("_operator.pow", &[Int(2), Int(-1)], Some(Float(0.5))),
            ("_operator.pow", &[Int(2), Int(10)], Some(Int(1024))),
            ("_operator.mul", &[Int(i64::MAX), Int(2)], None),
            ("_operator.add", &[Bool(true), Int(2)], Some(Int(3))),
            ("_operator.rshift", &[Int(-5), Int(1)], Some(Int(-3))),
            ("_operator.and_", &[Bool(true), Bool(false)], Some(Bool(false))),
            ("_operator.ne", &[Float(f64::NAN), Float(f64::NAN)], Some(Bool(true))),
            ("torch.sym_max", &[Int(3), Float(2.0)], Some(Float(3.0))),
            ("math.trunc", &[Float(-2.7)], Some(Int(-2))),
            ("torch.sym_ite", &[Bool(false), Int(1), Int(2)], Some(Int(2))),
        ];
        for (target, numbers, expected) in table {
            let result = Function::named(target).unwrap().apply(numbers).ok();
            assert_eq!(result, *expected, "{target} of {numbers:?}");
        }
    }
}
