//! Represents a value as a polynomial in the softmax and a few related quantities, the [`Atom`]s. Programs spell the
//! softmax and its derivative in many ways, and those that are algebraically equal get the same polynomial.

use std::collections::BTreeMap;

use ferrox_ir::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Atom {
    /// The softmax probability `p`: one score's share of its row.
    Softmax,
    /// The gradient of the attention weights, `dO Vᵀ`, by its position among the trace's cotangents.
    Cotangent(usize),
    /// A number for each row, by its position among the [`Row`](super::algebra::Row)s.
    Row(usize),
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

/// `softmax · cotangent · pointwise · row`, which is what the kernels can sum.
#[derive(Clone)]
pub struct Product {
    pub cotangent: Option<usize>,
    /// Of factors and gates, and [normalised](Polynomial::normalised).
    pub pointwise: Polynomial,
    pub row: Polynomial,
}

/// Coefficients that were multiplied up in different orders differ by less.
const ROUNDING: f64 = 1e-12;
/// Bounds on the work for each value. The gradient of a soft cap under dropout has four monomials.
const MOST_MONOMIALS: usize = 32;
const HIGHEST_POWER: i32 = 4;

impl PartialEq for Polynomial {
    fn eq(&self, other: &Self) -> bool {
        self.clone().plus(&other.scaled(-1.0)).0.is_empty()
    }
}

impl From<Atom> for Polynomial {
    fn from(atom: Atom) -> Self {
        Self::term(Monomial::from([(atom, 1)]), 1.0)
    }
}

impl Polynomial {
    pub fn term(monomial: Monomial, coefficient: f64) -> Self {
        Self((coefficient != 0.0).then_some((monomial, coefficient)).into_iter().collect())
    }

    pub fn number(number: f64) -> Self {
        Self::term(Monomial::new(), number)
    }

    pub fn one() -> Self {
        Self::number(1.0)
    }

    pub fn as_number(&self) -> Option<f64> {
        self.atoms().next().is_none().then(|| self.0.values().sum())
    }

    pub fn atoms(&self) -> impl Iterator<Item = Atom> {
        self.0.keys().flat_map(Monomial::keys).copied()
    }

    /// The scalars that its factors and gates stand for.
    pub fn scalars(&self) -> impl Iterator<Item = Value> {
        self.atoms()
            .filter_map(|atom| if let Atom::Factor(value) | Atom::Gate(value) = atom { Some(value) } else { None })
    }

    /// Whether it is small enough to go on with, and f32 holds its coefficients.
    pub fn is_tame(&self) -> bool {
        self.0.len() <= MOST_MONOMIALS
            && self.0.keys().flat_map(Monomial::values).all(|power| power.abs() <= HIGHEST_POWER)
            && self.0.values().all(|coefficient| (1e-30..1e30).contains(&coefficient.abs()))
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

    /// Of one monomial of factors and rows.
    pub fn reciprocal(&self) -> Option<Self> {
        let (monomial, coefficient) = self.0.iter().next().filter(|_| self.0.len() == 1)?;
        let inverse = monomial
            .iter()
            .map(|(&atom, power)| matches!(atom, Atom::Row(_) | Atom::Factor(_)).then_some((atom, -power)));
        Some(Self::term(inverse.collect::<Option<_>>()?, 1.0 / coefficient))
    }

    /// The first coefficient, and the polynomial divided by it.
    pub fn normalised(&self) -> (f64, Self) {
        let first = self.0.values().next().copied().unwrap_or(1.0);
        (first, Self(self.0.iter().map(|(monomial, coefficient)| (monomial.clone(), coefficient / first)).collect()))
    }

    /// The polynomial as a sum of products, if each monomial has the softmax once and a cotangent at most once.
    pub fn products(&self) -> Option<Vec<Product>> {
        let mut cofactors = BTreeMap::<(Option<usize>, Monomial), Self>::new();
        for (monomial, &coefficient) in &self.0 {
            let (mut cotangent, mut row, mut pointwise) = (None, Monomial::new(), Monomial::new());
            for (&atom, &power) in monomial {
                match atom {
                    Atom::Softmax => {}
                    Atom::Cotangent(position) if power == 1 && cotangent.is_none() => cotangent = Some(position),
                    Atom::Cotangent(_) => return None,
                    Atom::Row(_) => _ = row.insert(atom, power),
                    Atom::Factor(_) | Atom::Gate(_) => _ = pointwise.insert(atom, power),
                }
            }
            monomial.get(&Atom::Softmax).filter(|&&power| power == 1)?;
            cofactors.entry((cotangent, row)).or_default().0.insert(pointwise, coefficient);
        }
        let mut products = Vec::<Product>::new();
        for ((cotangent, row), cofactor) in cofactors {
            let (coefficient, pointwise) = cofactor.normalised();
            match products.iter_mut().find(|known| known.cotangent == cotangent && known.pointwise == pointwise) {
                Some(known) => _ = known.row.0.insert(row, coefficient),
                None => products.push(Product { cotangent, pointwise, row: Self::term(row, coefficient) }),
            }
        }
        Some(products)
    }
}
