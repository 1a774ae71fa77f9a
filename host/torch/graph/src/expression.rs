//! The Python expressions over the inputs' sizes in which `torch.export` records its guards.

use crate::number::{Function, Number};

/// Bounds the recursion of parsing, evaluating and dropping an expression.
const MAX_TOKENS: usize = 1000;
const MAX_NESTING: usize = 50;

/// Python's binary operators with their functions, from the loosest binding to the tightest.
const LEVELS: &[&[(&str, &str)]] = &[
    &[("or", "or_")],
    &[("and", "and_")],
    &[("==", "eq"), ("!=", "ne"), ("<=", "le"), (">=", "ge"), ("<", "lt"), (">", "gt")],
    &[("+", "add"), ("-", "sub")],
    &[("//", "floordiv"), ("/", "truediv"), ("*", "mul"), ("%", "mod")],
];
const COMPARISONS: usize = 2;

#[derive(Debug)]
pub enum Expression {
    Constant(Number),
    /// An input's name and one of its dimensions.
    Size(String, usize),
    /// A function, by the name that a graph's node would give it, and its operands.
    Call(String, Function, Vec<Expression>),
}

impl Expression {
    /// `None` if the text is anything but arithmetic on sizes, such as a condition on strides.
    pub fn parse(text: &str) -> Option<Self> {
        let mut parser = Parser { rest: text, tokens: 0, nesting: 0 };
        parser.binary(0).filter(|_| parser.rest.trim().is_empty())
    }

    /// `None` if `size` does not know a size that is needed, or if Python would raise.
    pub fn value(&self, size: &impl Fn(&str, usize) -> Option<i64>) -> Option<Number> {
        match self {
            Self::Constant(number) => Some(*number),
            Self::Size(input, dimension) => size(input, *dimension).map(Number::Int),
            Self::Call(_, function, operands) => {
                let numbers = operands.iter().map(|operand| operand.value(size));
                function.apply(&numbers.collect::<Option<Vec<_>>>()?).ok()
            }
        }
    }

    /// Each size that it reads.
    pub fn sizes(&self) -> Vec<(&str, usize)> {
        match self {
            Self::Constant(_) => vec![],
            Self::Size(input, dimension) => vec![(input, *dimension)],
            Self::Call(.., operands) => operands.iter().flat_map(Self::sizes).collect(),
        }
    }

    fn call(name: &str, operands: Vec<Self>) -> Option<Self> {
        let function = Function::named(name).filter(|f| f.arity() == operands.len())?;
        Some(Self::Call(name.into(), function, operands))
    }
}

struct Parser<'a> {
    rest: &'a str,
    tokens: usize,
    nesting: usize,
}

impl<'a> Parser<'a> {
    fn binary(&mut self, level: usize) -> Option<Expression> {
        let Some(operators) = LEVELS.get(level) else { return self.unary() };
        let mut left = self.binary(level + 1)?;
        while let Some((_, name)) = operators.iter().find(|(symbol, _)| self.eat(symbol)) {
            let right = self.binary(level + 1)?;
            left = Expression::call(&format!("_operator.{name}"), vec![left, right])?;
        }
        Some(left)
    }

    fn unary(&mut self) -> Option<Expression> {
        (self.tokens, self.nesting) = (self.tokens + 1, self.nesting + 1);
        if self.tokens > MAX_TOKENS || self.nesting > MAX_NESTING {
            return None;
        }
        let expression = if self.eat("not ") {
            Expression::call("torch.sym_not", vec![self.binary(COMPARISONS)?])
        } else if self.eat("-") {
            Expression::call("_operator.neg", vec![self.unary()?])
        } else {
            let base = self.atom()?;
            if self.eat("**") {
                Expression::call("_operator.pow", vec![base, self.unary()?])
            } else {
                Some(base)
            }
        };
        self.nesting -= 1;
        expression
    }

    fn atom(&mut self) -> Option<Expression> {
        if self.eat("(") {
            return self.binary(0).filter(|_| self.eat(")"));
        }
        match self.word() {
            "L" => self.size(),
            name if self.eat("(") => self.function(name),
            digits => {
                let int = digits.parse().map(Number::Int);
                int.or_else(|_| digits.parse().map(Number::Float)).ok().map(Expression::Constant)
            }
        }
    }

    /// What follows the `L` of `L['batch']['x'].size()[1]`. The input is named as in the signature.
    fn size(&mut self) -> Option<Expression> {
        let mut input = String::new();
        while self.eat("[") {
            if self.eat("'") {
                let (key, rest) = self.rest.split_once('\'')?;
                (input, self.rest) = (key.into(), rest);
            } else {
                input = format!("{input}_{}", self.word());
            }
            self.eat("]").then_some(())?;
        }
        self.eat(".size()[").then_some(())?;
        let dimension = self.word().parse().ok()?;
        self.eat("]").then_some(Expression::Size(input, dimension))
    }

    fn function(&mut self, name: &str) -> Option<Expression> {
        let name = match name {
            "max" => "torch.sym_max",
            "min" => "torch.sym_min",
            "float" => "torch.sym_float",
            "math.sqrt" => "torch.sym_sqrt",
            other => other,
        };
        let mut operands = vec![self.binary(0)?];
        while self.eat(",") {
            if operands.len() == 2 {
                operands = vec![Expression::call(name, operands)?];
            }
            operands.push(self.binary(0)?);
        }
        Expression::call(name, operands).filter(|_| self.eat(")"))
    }

    fn word(&mut self) -> &'a str {
        let rest = self.rest.trim_start();
        let end = rest.find(|c: char| !(c.is_ascii_alphanumeric() || "._".contains(c)));
        let word;
        (word, self.rest) = rest.split_at(end.unwrap_or(rest.len()));
        word
    }

    fn eat(&mut self, symbol: &str) -> bool {
        let rest = self.rest.trim_start().strip_prefix(symbol);
        self.rest = rest.unwrap_or(self.rest);
        rest.is_some()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;
    use crate::number::Number::{Bool, Float, Int};

    fn value(text: &str) -> Option<Number> {
        let size = |input: &str, dimension: usize| match input {
            "x" => [4, 20].get(dimension).copied(),
            "list_1" => Some(7),
            _ => None,
        };
        Expression::parse(text)?.value(&size)
    }

    #[test]
    fn values_are_pythons() {
        for (text, expected) in [
            ("L['x'].size()[1] > 16", Some(Bool(true))),
            ("(L['batch']['x'].size()[1] % 3) == 0", Some(Bool(false))),
            ("1 + (((-3) + L['x'].size()[1]) // 2)", Some(Int(9))),
            ("10 - 3 - 2*L['list'][1].size()[0]", Some(Int(-7))),
            ("-2 ** 2 * 3", Some(Int(-12))),
            ("9.0 + torch.sym_float(L['x'].size()[0]) ** 0.5", Some(Float(11.0))),
            ("max(1, L['x'].size()[0], 2) + math.ceil(7 / 2) + math.floor(-0.5)", Some(Int(7))),
            ("1 > 2 and 1 > 2 or not 3 <= 2", Some(Bool(true))),
            ("L['x'].stride()[0] == 1", None),
            ("L['other'].size()[0] == 1", None),
            ("1 if 2 > 1 else 0", None),
            ("1 // 0", None),
        ] {
            assert_eq!(value(text), expected, "{text}");
        }
    }

    #[test]
    fn huge_expressions_are_passed_over() {
        for piece in ["(", "-", "1+", "not ", "max(1,", "2**"] {
            assert_eq!(value(&format!("{}1", piece.repeat(100_000))), None);
        }
    }

    proptest! {
        #[test]
        fn no_text_panics(pieces in prop::collection::vec(select(&[
            "L['x'].size()[1]", "L", "[", "]", "'", "(", ")", ",", "max(", "-", "**", "//", "%", "*",
            "0", "9223372036854775807", "1e308", " and ", "not ", "<", "é",
        ][..]), 0..12)) {
            value(&pieces.concat());
        }
    }
}
