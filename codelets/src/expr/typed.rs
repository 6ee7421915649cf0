//! Operations on numbers of a type that is known only at run time.

use tilewright_runtime::DType;

use super::{Binary, BitOp, Builder, Comparison, DoubleOp, Id, IntegerOp, Op, Unary};

impl Builder {
    fn double(&mut self, op: DoubleOp, arguments: &[Id]) -> Id {
        self.push(Op::Integer(IntegerOp::Double(op)), arguments)
    }

    /// An integer, or the bits of an `f64` or a `u64`.
    pub fn integer(&mut self, value: i64) -> Id {
        self.push(Op::Integer(IntegerOp::Constant(value)), &[])
    }

    /// A constant of `dtype`.
    pub fn constant_of(&mut self, dtype: DType, value: f64) -> Id {
        match dtype {
            DType::F64 => self.integer(value.to_bits() as i64),
            DType::U64 => self.integer(value as u64 as i64),
            _ if dtype.is_integer() => self.integer(value as i64),
            _ => self.constant(value as f32),
        }
    }

    /// A function of one number. That of an integer is taken in `f64` unless it is exact, and then truncated.
    pub fn unary_of(&mut self, dtype: DType, op: Unary, a: Id) -> Id {
        if !dtype.is_integer() {
            return if dtype == DType::F64 { self.double(DoubleOp::Unary(op), &[a]) } else { self.unary(op, a) };
        }
        let zero = self.integer(0);
        let negated = self.binary_of(dtype, Binary::Sub, zero, a);
        match op {
            Unary::Neg => negated,
            Unary::Abs if dtype.bounds()[0] < 0 => self.binary_of(dtype, Binary::Max, a, negated),
            Unary::Abs | Unary::Floor | Unary::RoundEven => a,
            Unary::Relu => self.binary_of(dtype, Binary::Max, a, zero),
            _ => {
                let double = self.convert(a, dtype, DType::F64);
                let result = self.double(DoubleOp::Unary(op), &[double]);
                self.convert(result, DType::F64, dtype)
            }
        }
    }

    /// A function of two numbers.
    pub fn binary_of(&mut self, dtype: DType, op: Binary, a: Id, b: Id) -> Id {
        match dtype {
            DType::F64 => self.double(DoubleOp::Binary(op), &[a, b]),
            _ if dtype.is_integer() => self.push(Op::Integer(IntegerOp::Binary(op, dtype)), &[a, b]),
            _ => self.binary(op, a, b),
        }
    }

    /// The exact remainder, with the sign of `a`.
    pub fn remainder_of(&mut self, dtype: DType, a: Id, b: Id) -> Id {
        if dtype.is_integer() {
            return self.push(Op::Integer(IntegerOp::Remainder(dtype)), &[a, b]);
        }
        let doubles = [a, b].map(|side| self.convert(side, dtype, DType::F64));
        let remainder = self.double(DoubleOp::Remainder, &doubles);
        self.convert(remainder, DType::F64, dtype)
    }

    /// A comparison of two numbers.
    pub fn compare_of(&mut self, dtype: DType, op: Comparison, a: Id, b: Id) -> Id {
        match dtype {
            DType::F64 => self.double(DoubleOp::Compare(op), &[a, b]),
            DType::U64 => {
                let top = self.integer(i64::MIN);
                let [a, b] =
                    [a, b].map(|side| self.push(Op::Integer(IntegerOp::Bits(BitOp::Xor, DType::I64)), &[side, top]));
                self.compare(op, a, b)
            }
            _ => self.compare(op, a, b),
        }
    }

    /// Casts `a` from the type `from` to the type `to`.
    pub fn convert(&mut self, a: Id, from: DType, to: DType) -> Id {
        match (from, to) {
            _ if from == to => a,
            (_, DType::F64) => self.double(DoubleOp::From(from), &[a]),
            (DType::F64, DType::Bool) => {
                let zero = self.integer(0);
                let is_zero = self.compare_of(from, Comparison::Equal, a, zero);
                self.not(is_zero)
            }
            (DType::F64, _) => {
                let converted = self.double(DoubleOp::To(to), &[a]);
                if to.is_wide() { converted } else { self.cast(converted, to) }
            }
            (DType::U64, _) if to.is_float() => {
                let double = self.convert(a, from, DType::F64);
                self.convert(double, DType::F64, to)
            }
            _ => self.cast(a, to),
        }
    }
}
