//! A choice of the mesh's axes that cut each factor of a rule.

use ferrox_ir::{MeshAxis, PartitionSpec};

use crate::rule::{Factors, Rule};

pub struct Assignment<'a> {
    rule: &'a Rule,
    /// For each factor. No axis is in two lists.
    cuts: Vec<Vec<MeshAxis>>,
}

impl<'a> Assignment<'a> {
    /// Follows the partition specs of some of the rule's arrays. Where they disagree, the earlier wins.
    pub fn following<'t>(rule: &'a Rule, specs: impl IntoIterator<Item = (usize, &'t PartitionSpec)>) -> Self {
        let mut assignment = Self { rule, cuts: vec![Vec::new(); rule.sizes.len()] };
        for (array, spec) in specs {
            rule.arrays[array].iter().zip(&spec.0).for_each(|(factors, axes)| assignment.follow(factors, axes));
        }
        assignment
    }

    fn follow(&mut self, factors: &[usize], mut axes: &[MeshAxis]) {
        for &factor in factors {
            let Some(rest) = axes.strip_prefix(&self.cuts[factor][..]) else { return };
            axes = rest;
            while let [axis, rest @ ..] = axes
                && self.uncut(factor).is_multiple_of(axis.size)
                && !self.cuts.iter().any(|cut| cut.contains(axis))
            {
                self.cuts[factor].push(*axis);
                axes = rest;
            }
            if self.uncut(factor) > 1 {
                return;
            }
        }
    }

    /// What is left of a factor for each device.
    fn uncut(&self, factor: usize) -> usize {
        self.rule.sizes[factor] / MeshAxis::parts(&self.cuts[factor])
    }

    /// How many of an axis's factors show in its partition spec. A part is one run of elements, so a factor can be cut only
    /// if nothing is left of the coarser ones.
    fn shown(&self, factors: &Factors) -> usize {
        factors.iter().position(|&factor| self.uncut(factor) > 1).map_or(factors.len(), |last| last + 1)
    }

    /// Without the cuts that some array could not show.
    pub fn consistent(mut self) -> Self {
        let hidden = |assignment: &Self| {
            let mut hidden =
                assignment.rule.arrays.iter().flatten().flat_map(|factors| &factors[assignment.shown(factors)..]);
            hidden.find(|&&factor| !assignment.cuts[factor].is_empty()).copied()
        };
        while let Some(factor) = hidden(&self) {
            self.cuts[factor].clear();
        }
        self
    }

    pub fn spec(&self, array: usize) -> PartitionSpec {
        let axes =
            |factors: &Factors| factors[..self.shown(factors)].iter().flat_map(|&f| self.cuts[f].clone()).collect();
        PartitionSpec(self.rule.arrays[array].iter().map(axes).collect())
    }

    pub fn axes(&self) -> Vec<MeshAxis> {
        self.cuts.concat()
    }

    /// The axes along which devices hold partial results.
    pub fn partial_axes(&self) -> Vec<MeshAxis> {
        if self.rule.combiner.is_none() {
            return Vec::new();
        }
        let shown = self.spec(self.rule.arrays.len() - 1).0.concat();
        self.axes().into_iter().filter(|axis| !shown.contains(axis)).collect()
    }
}
