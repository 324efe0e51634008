//! Represents a value as a polynomial in the softmax and a few related quantities, the [`Atom`]s. Programs spell the
//! softmax and its derivative in many ways, and those that are algebraically equal get the same polynomial.

use std::collections::BTreeMap;

use ferrox_ir::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Atom {
    /// The softmax probability `p`: one score's share of its row.
    Softmax,
    /// The row's sum of exponentials.
    RowSum,
    /// The gradient of the attention weights, `dO Vᵀ`: the matmul of the result's cotangent and the values.
    Cotangent,
    /// The row's sum of `Softmax` times `Cotangent`, with any factors such as dropout. FlashAttention calls it D.
    Correction,
    /// One where a logit equals the row maximum, and zero elsewhere. It appears in the gradient of that maximum.
    IsRowMax,
    /// The row's sum of `IsRowMax`: how many of its logits equal the row maximum.
    RowMaxCount,
    /// A function of the score and of terms.
    Factor(Value),
    /// One where such a function holds. Elsewhere the monomial is zero, even if another atom is not finite.
    Gate(Value),
}

/// The power of each atom, which is not zero.
pub type Monomial = BTreeMap<Atom, i32>;

/// The coefficient of each monomial, which is not zero.
#[derive(Clone, Debug, Default)]
pub struct Polynomial(pub BTreeMap<Monomial, f64>);

/// Coefficients that were multiplied up in different orders differ by less.
const ROUNDING: f64 = 1e-12;

impl Atom {
    pub fn is_pointwise(self) -> bool {
        matches!(self, Self::Factor(_) | Self::Gate(_))
    }

    pub fn is_of_row(self) -> bool {
        matches!(self, Self::RowSum | Self::Correction | Self::RowMaxCount)
    }
}

impl Polynomial {
    pub fn term(monomial: Monomial, coefficient: f64) -> Self {
        Self((coefficient != 0.0).then_some((monomial, coefficient)).into_iter().collect())
    }

    pub fn number(number: f64) -> Self {
        Self::term(Monomial::new(), number)
    }

    pub fn product(atoms: &[Atom]) -> Self {
        Self::term(atoms.iter().map(|&atom| (atom, 1)).collect(), 1.0)
    }

    pub fn single(&self) -> Option<(&Monomial, f64)> {
        self.0.iter().next().filter(|_| self.0.len() == 1).map(|(monomial, &coefficient)| (monomial, coefficient))
    }

    pub fn plus(mut self, other: &Self) -> Self {
        for (monomial, added) in &other.0 {
            let sum = self.0.remove(monomial).unwrap_or(0.0) + added;
            if sum.abs() > ROUNDING * added.abs() {
                self.0.insert(monomial.clone(), sum);
            }
        }
        self
    }

    pub fn scaled(&self, factor: f64) -> Self {
        self.times(&Self::number(factor))
    }

    pub fn times(&self, other: &Self) -> Self {
        itertools::iproduct!(&self.0, &other.0).fold(Self::default(), |sum, ((left, a), (right, b))| {
            let mut monomial = left.clone();
            for (&atom, power) in right {
                let power = monomial.remove(&atom).unwrap_or(0) + power;
                monomial.extend((power != 0).then_some((atom, if matches!(atom, Atom::Gate(_)) { 1 } else { power })));
            }
            sum.plus(&Self::term(monomial, a * b))
        })
    }

    /// Of a monomial of factors and of sums that are never zero.
    pub fn reciprocal(&self) -> Option<Self> {
        let (monomial, coefficient) = self.single()?;
        let inverse = monomial.iter().map(|(&atom, power)| {
            matches!(atom, Atom::RowSum | Atom::RowMaxCount | Atom::Factor(_)).then_some((atom, -power))
        });
        Some(Self::term(inverse.collect::<Option<_>>()?, 1.0 / coefficient))
    }

    /// The pointwise polynomial by which this multiplies the product of `atoms`.
    pub fn cofactor(&self, atoms: &[Atom]) -> Self {
        let divided = self.0.iter().filter_map(|(monomial, &coefficient)| {
            let mut rest = monomial.clone();
            let divides = atoms.iter().all(|atom| rest.remove(atom) == Some(1));
            (divides && rest.keys().all(|atom| atom.is_pointwise())).then_some((rest, coefficient))
        });
        Self(divided.collect())
    }

    pub fn equals(&self, other: &Self) -> bool {
        self.clone().plus(&other.scaled(-1.0)).0.is_empty()
    }

    /// The first coefficient, and the polynomial divided by it.
    pub fn normalised(&self) -> Option<(f64, Self)> {
        let first = *self.0.values().next()?;
        Some((
            first,
            Self(self.0.iter().map(|(monomial, coefficient)| (monomial.clone(), coefficient / first)).collect()),
        ))
    }
}
