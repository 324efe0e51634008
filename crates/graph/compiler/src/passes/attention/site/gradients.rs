//! Writes products in the form of a [`Backward`] pass, and lets those that agree share one.

use itertools::Itertools;

use super::super::algebra::Row;
use super::super::axes::{Array, Axis};
use super::super::polynomial::{Atom, Polynomial, Product};
use super::super::scalars::source;
use super::{Addend, Backward, FEWEST_FEATURES, Output, Request, Site};

/// `scale · gradient · softmax · (weights · factor · cotangent - correction)`, where the factor is of rows.
pub struct Gradient {
    pub scale: f64,
    pub gradient: Polynomial,
    weights: Polynomial,
    cotangent: Option<(usize, Polynomial)>,
    correction: Polynomial,
}

impl Gradient {
    pub fn without_cotangent(Product { pointwise, row, .. }: Product) -> Self {
        Self {
            scale: 1.0,
            gradient: pointwise,
            weights: Polynomial::one(),
            cotangent: None,
            correction: row.scaled(-1.0),
        }
    }
}

impl Site<'_> {
    /// `matrix` times `factor`, as a constant and what is left. Where the program has divided by the same, none is.
    pub(super) fn scaled_cotangent(&mut self, matrix: &Array, factor: &Polynomial) -> (f64, (Array, Polynomial)) {
        if factor.as_number().is_none()
            && let Some((undivided, divisor)) = self.trace.algebra.unscaled(&source(self.graph, matrix))
            && let Some(scale) = factor.times(&divisor).as_number().filter(|&scale| scale != 0.0)
        {
            return (scale, (source(self.graph, &undivided), Polynomial::one()));
        }
        let (scale, factor) = factor.normalised();
        (scale, (matrix.clone(), factor))
    }

    /// Each product that has a cotangent, with the one that is its correction; and the products that are left.
    pub(super) fn gradients_in(&self, products: &[Product]) -> (Vec<Gradient>, Vec<Product>) {
        let (own, mut rest): (Vec<_>, Vec<_>) =
            products.iter().cloned().partition(|product| product.cotangent.is_some());
        let (one, count) = (Polynomial::one(), own.len());
        let mut forms = Vec::new();
        for Product { cotangent, pointwise, row } in own {
            let candidates = self.forwards.iter().map(|pass| &pass.weights).chain([&one]);
            let found = candidates.cartesian_product(0..rest.len()).find_map(|(weights, position)| {
                let (scale, product) = weights.times(&rest[position].pointwise).normalised();
                (product == pointwise).then_some((weights, position, 1.0 / scale))
            });
            let cotangent = cotangent.map(|position| (position, row));
            let Some((weights, position, scale)) = found else {
                forms.push(Gradient {
                    scale: 1.0,
                    gradient: pointwise,
                    weights: one.clone(),
                    cotangent,
                    correction: Polynomial::default(),
                });
                continue;
            };
            // Each of several cotangents is centred by its own correction, before the kernel rounds it.
            let is_own = |atom: &Atom| {
                matches!((atom, &cotangent), (&Atom::Row(row), Some((own, _)))
                    if matches!(self.trace.algebra.rows[row], Row::Correction { cotangent, .. } if cotangent == *own))
            };
            let is_last = forms.len() + 1 == count;
            let (taken, left) = std::mem::take(&mut rest[position].row.0)
                .into_iter()
                .partition(|(monomial, _)| is_last || monomial.keys().any(is_own));
            rest[position].row = Polynomial(left);
            let (gradient, correction) = (rest[position].pointwise.clone(), Polynomial(taken).scaled(-1.0 / scale));
            forms.push(Gradient { scale, gradient, weights: weights.clone(), cotangent, correction });
        }
        rest.retain(|product| !product.row.0.is_empty());
        (forms, rest)
    }

    /// The output that gives `request` of `form`.
    pub(super) fn gradient(&mut self, form: Gradient, mut request: Request, part: Option<usize>) -> Addend {
        let gradient = matches!(request.output, Output::Matrix { .. }).then_some(form.gradient);
        let mut pass = Backward {
            weights: form.weights,
            cotangent: None,
            values: None,
            features: Axis::features(FEWEST_FEATURES),
            correction: Some(form.correction),
            gradient,
            outputs: Vec::new(),
        };
        if let Some((position, factor)) = form.cotangent {
            let [cotangent, values] = self.cotangents[position].clone();
            let (scale, cotangent) = self.scaled_cotangent(&cotangent, &factor);
            request.scale *= scale;
            pass.correction = pass.correction.map(|correction| correction.scaled(1.0 / scale));
            pass.features = values.features().unwrap_or(pass.features);
            (pass.cotangent, pass.values) = (Some(cotangent), Some(values));
        }
        self.join(pass, request, part)
    }

    /// Adds `request` to a pass that agrees with `new`, or else to that.
    pub(super) fn join(&mut self, new: Backward, request: Request, part: Option<usize>) -> Addend {
        fn agree<T: PartialEq>(lhs: &Option<T>, rhs: &Option<T>) -> bool {
            lhs.is_none() || rhs.is_none() || lhs == rhs
        }
        let agrees = |pass: &Backward| {
            pass.cotangent.is_some()
                && (&pass.cotangent, &pass.weights, pass.features) == (&new.cotangent, &new.weights, new.features)
                && agree(&pass.values, &new.values)
                && agree(&pass.correction, &new.correction)
                && agree(&pass.gradient, &new.gradient)
        };
        let Some(index) = self.backwards.iter().position(agrees) else {
            self.backwards.push(Backward { outputs: vec![request], ..new });
            return Addend::Backward { pass: self.backwards.len() - 1, output: 0, part, factor: 1.0 };
        };
        let pass = &mut self.backwards[index];
        pass.values = pass.values.take().or(new.values);
        pass.correction = pass.correction.take().or(new.correction);
        pass.gradient = pass.gradient.take().or(new.gradient);
        let Some(output) = pass.outputs.iter().position(|own| own.is_same_matrix(&request)) else {
            pass.outputs.push(request);
            return Addend::Backward { pass: index, output: pass.outputs.len() - 1, part, factor: 1.0 };
        };
        pass.outputs[output].widen_for(&request);
        Addend::Backward { pass: index, output, part, factor: request.scale / pass.outputs[output].scale }
    }
}
