//! Medians, and how far they can be trusted.

use fastrand::Rng;
use serde::{Deserialize, Serialize};

const RESAMPLES: usize = 2000;
/// The share of resamples that an interval leaves out on each side.
const TAIL: usize = RESAMPLES / 40;
/// An interval is no wider than its samples, and five lie on one side of the median 1 time in 16.
pub(crate) const FEWEST: usize = 5;

/// A value, and its 95% interval by the percentile bootstrap.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Estimate {
    pub(crate) value: f64,
    pub(crate) interval: Option<[f64; 2]>,
}

pub(crate) fn middle(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut sorted = Vec::from_iter(values);
    sorted.sort_by(f64::total_cmp);
    let low = sorted.len().checked_sub(1)? / 2;
    let high = sorted.len() / 2;
    Some(sorted[low].midpoint(sorted[high]))
}

pub(crate) fn median(values: &[f64]) -> Option<Estimate> {
    let interval = bootstrap(values.len(), |random| resampled(values, random));
    Some(Estimate { value: middle(values.iter().copied())?, interval })
}

/// Of two medians. There is none to a baseline that is not positive.
pub(crate) fn ratio(values: &[f64], baseline: &[f64]) -> Option<Estimate> {
    let divide = |above: Option<f64>, below: Option<f64>| {
        Some(above? / below.filter(|below| *below > 0.0)?).filter(|ratio| ratio.is_finite())
    };
    let interval = bootstrap(values.len().min(baseline.len()), |random| {
        divide(resampled(values, random), resampled(baseline, random))
    });
    let value = divide(middle(values.iter().copied()), middle(baseline.iter().copied()))?;
    Some(Estimate { value, interval })
}

/// With a fixed seed, so that the same samples always give the same report.
fn bootstrap(samples: usize, draw: impl Fn(&mut Rng) -> Option<f64>) -> Option<[f64; 2]> {
    if samples < FEWEST {
        return None;
    }
    let mut random = Rng::with_seed(0);
    let mut draws = (0..RESAMPLES).map(|_| draw(&mut random)).collect::<Option<Vec<_>>>()?;
    draws.sort_by(f64::total_cmp);
    Some([draws[TAIL], draws[RESAMPLES - 1 - TAIL]])
}

fn resampled(values: &[f64], random: &mut Rng) -> Option<f64> {
    middle(values.iter().map(|_| values[random.usize(..values.len())]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_median_ignores_order_and_outliers() {
        assert_eq!(middle([1e9, 1.0, 2.0]), Some(2.0));
        assert_eq!(middle([4.0, 1.0, 2.0, 1e9]), Some(3.0));
        assert_eq!(median(&[]), None);
    }

    #[test]
    fn four_samples_give_no_interval() {
        assert_eq!(median(&[1.0, 3.0, 1.0, 3.0]), Some(Estimate { value: 2.0, interval: None }));
        assert_eq!(ratio(&[2.0; 9], &[1.0; 4]), Some(Estimate { value: 2.0, interval: None }));
    }

    #[test]
    fn there_is_no_ratio_to_nothing() {
        for baseline in [&[][..], &[0.0; 5], &[-1.0; 5]] {
            assert_eq!(ratio(&[1.0; 5], baseline), None);
        }
    }

    #[test]
    fn an_interval_holds_the_truth_about_19_times_in_20() {
        let mut random = Rng::with_seed(1);
        let mut noisy = |centre: f64| [(); 15].map(|()| centre * (0.5 + random.f64()));
        let holds = |estimate: Option<Estimate>, truth| {
            let [low, high] = estimate.unwrap().interval.unwrap();
            usize::from((low..=high).contains(&truth))
        };
        let mut medians = 0;
        let mut ratios = 0;
        for _ in 0..200 {
            let slow = noisy(30.0);
            let quick = noisy(10.0);
            medians += holds(median(&slow), 30.0);
            ratios += holds(ratio(&slow, &quick), 3.0);
        }
        assert!(
            (178..200).contains(&medians) && (178..200).contains(&ratios),
            "{medians} {ratios}"
        );
    }
}
