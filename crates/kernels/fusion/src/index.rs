//! Integer expressions for the indices of elements, kept simplified by their ranges.
//!
//! Equal expressions are nearly always equal values of [`Index`], which is how loads are shared and found to be
//! neighbours, and how a row's reduction is seen to be used only by that row.

use cranelift_entity::{PrimaryMap, entity_impl};
use num_integer::Integer;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct AtomId(u32);
entity_impl!(AtomId, "atom");

/// An interned sum of atoms with coefficients. The first is the empty sum.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TermsId(u32);
entity_impl!(TermsId, "terms");

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Index {
    pub terms: TermsId,
    pub constant: i64,
}

/// The operands of `Div` and `Rem` are never negative.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Atom {
    /// Variables are numbered from zero, as they are made.
    Variable(usize),
    Div(Index, i64),
    Rem(Index, i64),
    Clamp(Index, i64, i64),
}

/// How often, for each row, an index takes a new value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Frequency {
    pub per_row: u64,
    /// Whether those values are shared out among the row's lanes.
    pub spread: bool,
}

impl Frequency {
    pub const ONCE: Self = Self { per_row: 1, spread: false };
}

/// Each view that does not compose with the last multiplies an index's length, and so the time to evaluate it.
const LONGEST_INDEX: u32 = 4096;

type Terms = SmallVec<[(AtomId, i64); 4]>;

#[derive(Clone, Copy)]
struct Facts {
    least: i64,
    greatest: i64,
    frequency: Frequency,
    length: u32,
}

impl Facts {
    const ZERO: Self = Self { least: 0, greatest: 0, frequency: Frequency::ONCE, length: 0 };
}

#[derive(Clone)]
pub struct Indices {
    atoms: PrimaryMap<AtomId, (Atom, Facts)>,
    sums: PrimaryMap<TermsId, (Terms, Facts)>,
    atom_ids: FxHashMap<Atom, AtomId>,
    sum_ids: FxHashMap<Terms, TermsId>,
    /// The answers of [`Indices::div`] and [`Indices::rem`]. Each view of an element asks for the same few again.
    simplified: FxHashMap<Atom, Index>,
    variables: usize,
}

impl Index {
    pub const fn constant(constant: i64) -> Self {
        Self { terms: TermsId(0), constant }
    }

    pub fn plus(self, offset: i64) -> Self {
        Self { constant: self.constant + offset, ..self }
    }

    pub fn as_constant(self) -> Option<i64> {
        (self.terms == TermsId(0)).then_some(self.constant)
    }
}

impl Indices {
    pub fn new() -> Self {
        let mut sums = PrimaryMap::new();
        sums.push((Terms::new(), Facts::ZERO));
        Self {
            atoms: PrimaryMap::new(),
            sums,
            atom_ids: FxHashMap::default(),
            sum_ids: FxHashMap::default(),
            simplified: FxHashMap::default(),
            variables: 0,
        }
    }

    /// The next variable, in `0..extent`.
    pub fn variable(&mut self, extent: usize, frequency: Frequency) -> Index {
        self.variables += 1;
        let facts = Facts { least: 0, greatest: extent as i64 - 1, frequency, length: 1 };
        self.atom(Atom::Variable(self.variables - 1), facts)
    }

    /// The next variable, for a number in `0..extent` that is loaded from `source`.
    pub fn loaded(&mut self, source: Index, extent: usize) -> Index {
        self.variables += 1;
        self.derived(Atom::Variable(self.variables - 1), source, 0, extent as i64 - 1)
    }

    pub fn terms(&self, index: Index) -> impl Iterator<Item = (Atom, i64)> {
        self.sums[index.terms].0.iter().map(|&(atom, coefficient)| (self.atoms[atom].0, coefficient))
    }

    /// The `stride` and `divisor` of a term `variable / divisor * stride`, if the index has one.
    pub fn linear_term(&self, index: Index, variable: Index) -> Option<(i64, i64)> {
        self.terms(index).find_map(|(atom, stride)| match atom {
            Atom::Div(operand, divisor) if operand == variable => Some((stride, divisor)),
            _ => (Some(atom) == self.lone_atom(variable)).then_some((stride, 1)),
        })
    }

    /// Every atom that has been made.
    pub fn atoms(&self) -> impl Iterator<Item = Atom> {
        self.atoms.values().map(|&(atom, _)| atom)
    }

    /// The least and greatest values.
    pub fn range(&self, index: Index) -> (i64, i64) {
        let facts = self.sums[index.terms].1;
        (facts.least + index.constant, facts.greatest + index.constant)
    }

    pub fn frequency(&self, index: Index) -> Frequency {
        self.sums[index.terms].1.frequency
    }

    /// How many atoms the index has when it is written out, with the sources of those that are loaded.
    fn length(&self, index: Index) -> u32 {
        self.sums[index.terms].1.length
    }

    /// The greatest number known to divide all but the constant; 0 for a constant.
    pub fn step(&self, index: Index) -> i64 {
        self.sums[index.terms].0.iter().fold(0, |step, (_, coefficient)| step.gcd(coefficient))
    }

    /// Whether evaluating the index would take too long.
    pub fn is_too_long(&self, index: Index) -> bool {
        self.length(index) > LONGEST_INDEX
    }

    pub fn evaluate(&self, index: Index, variable: &impl Fn(usize) -> i64) -> i64 {
        let term = |&(id, coefficient): &(AtomId, i64)| {
            let (atom, facts) = self.atoms[id];
            coefficient
                * match atom {
                    Atom::Variable(number) => variable(number).min(facts.greatest),
                    Atom::Div(operand, divisor) => self.evaluate(operand, variable) / divisor,
                    Atom::Rem(operand, divisor) => self.evaluate(operand, variable) % divisor,
                    Atom::Clamp(operand, low, high) => self.evaluate(operand, variable).clamp(low, high),
                }
        };
        index.constant + self.sums[index.terms].0.iter().map(term).sum::<i64>()
    }

    /// The sum of indices, each times its factor.
    pub fn sum(&mut self, parts: impl IntoIterator<Item = (Index, i64)>) -> Index {
        let (mut terms, mut constant) = (Terms::new(), 0);
        for (index, factor) in parts {
            constant += index.constant * factor;
            terms.extend(self.sums[index.terms].0.iter().map(|&(atom, coefficient)| (atom, coefficient * factor)));
        }
        terms.sort_unstable();
        terms.dedup_by(|next, kept| {
            let same = next.0 == kept.0;
            kept.1 += if same { next.1 } else { 0 };
            same
        });
        terms.retain(|(_, coefficient)| *coefficient != 0);
        self.rejoin(&terms).unwrap_or_else(|| self.intern(terms)).plus(constant)
    }

    /// `major * size + minor`.
    pub fn join(&mut self, major: Index, size: usize, minor: Index) -> Index {
        self.sum([(major, size as i64), (minor, 1)])
    }

    /// Rounds down.
    pub fn div(&mut self, index: Index, divisor: i64) -> Index {
        if divisor == 1 {
            return index;
        }
        self.remembered(Atom::Div(index, divisor), |indices| indices.new_quotient(index, divisor))
    }

    fn remembered(&mut self, question: Atom, simplify: impl FnOnce(&mut Self) -> Index) -> Index {
        if let Some(&known) = self.simplified.get(&question) {
            return known;
        }
        let answer = simplify(self);
        self.simplified.insert(question, answer);
        answer
    }

    fn new_quotient(&mut self, index: Index, divisor: i64) -> Index {
        let (whole, rest) = self.split(index, divisor);
        let (least, greatest) = self.range(rest);
        let fraction = if greatest < divisor {
            return whole;
        } else if let Some((factor, coarse, _)) = self.common_factor(rest, divisor) {
            self.div(coarse, divisor / factor)
        } else {
            match self.lone_atom(rest) {
                Some(Atom::Div(inner, first)) => self.div(inner, first * divisor),
                Some(Atom::Rem(inner, modulus)) if modulus % divisor == 0 => {
                    let quotient = self.div(inner, divisor);
                    self.rem(quotient, modulus / divisor)
                }
                _ => self.derived(Atom::Div(rest, divisor), rest, least / divisor, greatest / divisor),
            }
        };
        self.sum([(whole, 1), (fraction, 1)])
    }

    /// What [`Indices::div`] leaves over.
    pub fn rem(&mut self, index: Index, divisor: i64) -> Index {
        if divisor == 1 {
            return Index::constant(0);
        }
        self.remembered(Atom::Rem(index, divisor), |indices| indices.new_remainder(index, divisor))
    }

    fn new_remainder(&mut self, index: Index, divisor: i64) -> Index {
        let (_, rest) = self.split(index, divisor);
        if self.range(rest).1 < divisor {
            return rest;
        }
        if let Some((factor, coarse, fine)) = self.common_factor(rest, divisor) {
            let coarse = self.rem(coarse, divisor / factor);
            return self.sum([(coarse, factor), (fine, 1)]);
        }
        match self.lone_atom(rest) {
            Some(Atom::Rem(inner, modulus)) if modulus % divisor == 0 => self.rem(inner, divisor),
            _ => self.derived(Atom::Rem(rest, divisor), rest, 0, divisor - 1),
        }
    }

    /// An index in `0..size` that equals `index` wherever that is in the range. Aligned neighbours stay neighbours.
    pub fn confine(&mut self, index: Index, size: usize) -> Index {
        let (size, (least, greatest)) = (size as i64, self.range(index));
        if least >= 0 && greatest < size {
            return index;
        }
        if greatest < 0 || least >= size || size == 1 {
            return Index::constant(0);
        }
        match self.common_factor(index, size) {
            Some((factor, coarse, fine)) => {
                let coarse = self.confine(coarse, (size / factor) as usize);
                self.sum([(coarse, factor), (fine, 1)])
            }
            None => self.derived(Atom::Clamp(index, 0, size - 1), index, least.max(0), greatest.min(size - 1)),
        }
    }

    /// The position along each axis of the element at a row-major `index`.
    pub fn coordinates(&mut self, index: Index, dims: &[usize]) -> SmallVec<[Index; 4]> {
        let mut coordinates: SmallVec<[Index; 4]> = SmallVec::from_elem(Index::constant(0), dims.len());
        let mut stride = 1;
        for (coordinate, &size) in coordinates.iter_mut().zip(dims).rev().filter(|(_, size)| **size > 1) {
            let above = self.div(index, stride);
            *coordinate = self.rem(above, size as i64);
            stride *= size as i64;
        }
        coordinates
    }

    /// Where the element at a row-major `index` lies, given each axis's size and stride.
    pub fn strided(&mut self, index: Index, axes: impl IntoIterator<Item = (usize, i64)>) -> Index {
        let (mut dims, mut strides) = (SmallVec::<[usize; 4]>::new(), SmallVec::<[i64; 4]>::new());
        for (size, stride) in axes.into_iter().filter(|&(size, _)| size > 1) {
            match (dims.last_mut(), strides.last_mut()) {
                (Some(outer), Some(outer_stride)) if *outer_stride == stride * size as i64 => {
                    (*outer, *outer_stride) = (*outer * size, stride);
                }
                _ => {
                    dims.push(size);
                    strides.push(stride);
                }
            }
        }
        match strides[..] {
            [] | [0] => Index::constant(0),
            [1] => index,
            _ => {
                let coordinates = self.coordinates(index, &dims);
                self.sum(coordinates.into_iter().zip(strides))
            }
        }
    }

    /// Writes `index` as `whole * divisor + rest`, where the least value of `rest` is in `0..divisor`.
    fn split(&mut self, index: Index, divisor: i64) -> (Index, Index) {
        let (mut whole, rest): (Terms, Terms) =
            self.sums[index.terms].0.iter().copied().partition(|(_, c)| c % divisor == 0);
        let rest = if whole.is_empty() { index } else { self.intern(rest).plus(index.constant) };
        whole.iter_mut().for_each(|(_, coefficient)| *coefficient /= divisor);
        let carry = self.range(rest).0.div_euclid(divisor);
        (self.intern(whole).plus(carry), rest.plus(-carry * divisor))
    }

    /// A factor of `of` such that `index` is `factor * coarse + fine`, with `fine` in `0..factor`.
    fn common_factor(&mut self, index: Index, of: i64) -> Option<(i64, Index, Index)> {
        let mut coefficients: SmallVec<[i64; 4]> =
            self.terms(index).map(|(_, coefficient)| coefficient.abs()).collect();
        coefficients.sort_unstable();
        let mut factor = of;
        for coefficient in coefficients.into_iter().rev() {
            factor = factor.gcd(&coefficient);
            if factor == 1 {
                break;
            }
            let (coarse, fine) = self.split(index, factor);
            if self.range(fine).1 < factor {
                return Some((factor, coarse, fine));
            }
        }
        None
    }

    /// Finds a remainder beside the quotient that it was parted from, and puts them together again.
    fn rejoin(&mut self, terms: &Terms) -> Option<Index> {
        for &(low, coefficient) in terms {
            let Atom::Rem(whole, divisor) = self.atoms[low].0 else { continue };
            for &(high, _) in terms.iter().filter(|(_, other)| Some(*other) == coefficient.checked_mul(divisor)) {
                let (quotient, high_atom) = (self.div(whole, divisor), self.atoms[high].0);
                let (expected, joined) = match high_atom {
                    Atom::Rem(_, upper) => (self.rem(quotient, upper), self.rem(whole, divisor.checked_mul(upper)?)),
                    _ => (quotient, whole),
                };
                if self.lone_atom(expected) == Some(high_atom) && self.sums[joined.terms].0.iter().all(|t| t.0 != low) {
                    let others = self.intern(terms.iter().copied().filter(|t| t.0 != low && t.0 != high).collect());
                    return Some(self.sum([(others, 1), (joined, coefficient)]));
                }
            }
        }
        None
    }

    fn lone_atom(&self, index: Index) -> Option<Atom> {
        match self.sums[index.terms].0[..] {
            [(atom, 1)] if index.constant == 0 => Some(self.atoms[atom].0),
            _ => None,
        }
    }

    fn derived(&mut self, atom: Atom, operand: Index, least: i64, greatest: i64) -> Index {
        let (frequency, length) = (self.frequency(operand), self.length(operand).saturating_add(1));
        self.atom(atom, Facts { least, greatest, frequency, length })
    }

    fn atom(&mut self, atom: Atom, facts: Facts) -> Index {
        if facts.least == facts.greatest {
            return Index::constant(facts.least);
        }
        let id = *self.atom_ids.entry(atom).or_insert_with(|| self.atoms.push((atom, facts)));
        self.intern([(id, 1)].into_iter().collect())
    }

    fn intern(&mut self, terms: Terms) -> Index {
        if terms.is_empty() {
            return Index::constant(0);
        }
        let id = *self.sum_ids.entry(terms).or_insert_with_key(|terms| {
            let mut sum = Facts::ZERO;
            for &(atom, coefficient) in terms {
                let facts = self.atoms[atom].1;
                let (first, second) = (facts.least * coefficient, facts.greatest * coefficient);
                sum.least += first.min(second);
                sum.greatest += first.max(second);
                sum.frequency = sum.frequency.max(facts.frequency);
                sum.length = sum.length.saturating_add(facts.length);
            }
            self.sums.push((terms.clone(), sum))
        });
        Index { terms: id, constant: 0 }
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn simplification_keeps_values_and_ranges() {
        const EXTENTS: [usize; 3] = [12, 4, 5];
        let points: Vec<[i64; 3]> = (0..240).map(|point| [point / 20, point / 5 % 4, point % 5]).collect();
        let mut random = SmallRng::seed_from_u64(0);
        for _ in 0..300 {
            let mut indices = Indices::new();
            let mut pool: Vec<(Index, Vec<i64>)> = (0..3)
                .map(|v| (indices.variable(EXTENTS[v], Frequency::ONCE), points.iter().map(|point| point[v]).collect()))
                .collect();
            for _ in 0..16 {
                let [(a, xs), (b, ys)] = [(); 2].map(|()| pool[random.random_range(0..pool.len())].clone());
                let (k, c) = ([1, 2, 3, 4, 6, 8, 12, 20][random.random_range(0..8)], random.random_range(-3..4));
                let (index, expected): (Index, Vec<i64>) = match random.random_range(0..5) {
                    0 => (indices.div(a, k), xs.iter().map(|x| x.div_euclid(k)).collect()),
                    1 => (indices.rem(a, k), xs.iter().map(|x| x.rem_euclid(k)).collect()),
                    2 => (
                        indices.sum([(a, -1), (b, k)]).plus(c),
                        xs.iter().zip(&ys).map(|(x, y)| y * k - x + c).collect(),
                    ),
                    3 => (indices.join(a, k as usize, b), xs.iter().zip(&ys).map(|(x, y)| x * k + y).collect()),
                    _ => {
                        let index = indices.confine(a, k as usize);
                        let confined = |point: &[i64; 3]| indices.evaluate(index, &|v| point[v]).clamp(0, k - 1);
                        (
                            index,
                            xs.iter()
                                .zip(&points)
                                .map(|(&x, p)| if (0..k).contains(&x) { x } else { confined(p) })
                                .collect(),
                        )
                    }
                };
                let (least, greatest) = indices.range(index);
                for (point, &value) in points.iter().zip(&expected) {
                    assert_eq!(indices.evaluate(index, &|v| point[v]), value);
                    assert!((least..=greatest).contains(&value));
                }
                pool.push((index, expected));
            }
        }
    }

    #[test]
    fn coordinates_join_into_the_index_they_came_from() {
        let mut indices = Indices::new();
        let index = indices.variable(3 * 10 * 7 * 4, Frequency::ONCE);
        let coordinates = indices.coordinates(index, &[3, 10, 7, 4]);
        assert_eq!(indices.sum(coordinates.into_iter().zip([280, 28, 4, 1])), index);
    }

    #[test]
    fn aligned_neighbours_stay_neighbours() {
        let mut indices = Indices::new();
        let thread = indices.variable(1000, Frequency::ONCE);
        let first = indices.sum([(thread, 4)]);
        let [a, b] = [0, 3].map(|offset| {
            let column = indices.rem(first.plus(offset), 40);
            indices.confine(column.plus(-8), 16)
        });
        assert_eq!((b, indices.step(a)), (a.plus(3), 4));
    }
}
