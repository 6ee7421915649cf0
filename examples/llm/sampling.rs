//! Picks the next token from its logits.

#[derive(clap::Args)]
pub struct Sampling {
    /// Divides the logits. With 0, the likeliest token is always taken
    #[arg(long, default_value_t = 0.0, value_parser = |text: &str| number_within(text, f32::MAX))]
    temperature: f32,
    /// Pick only among so many of the likeliest tokens, or among all with 0
    #[arg(long, default_value_t = 50)]
    top_k: usize,
    /// Of those, pick only among the likeliest whose chances add up to this
    #[arg(long, default_value_t = 1.0, value_parser = |text: &str| number_within(text, 1.0))]
    top_p: f32,
}

fn number_within(text: &str, most: f32) -> Result<f32, String> {
    text.parse()
        .ok()
        .filter(|number| (0.0..=most).contains(number))
        .ok_or(format!("it must be a number from 0 to {most:?}"))
}

impl Sampling {
    /// `draw` is uniform between 0 and 1.
    pub fn pick(&self, logits: &[f32], draw: f64) -> Result<u32, &'static str> {
        if logits.iter().any(|logit| !logit.is_finite()) {
            return Err("the model's logits are not finite: try `--weights float`");
        }
        let mut tokens = Vec::from_iter(0..logits.len());
        let likeliest_first = |a: &usize, b: &usize| logits[*b].total_cmp(&logits[*a]).then(a.cmp(b));
        let count = if self.temperature == 0.0 { 1 } else { self.top_k };
        if (1..tokens.len()).contains(&count) {
            tokens.select_nth_unstable_by(count, likeliest_first);
            tokens.truncate(count);
        }
        tokens.sort_unstable_by(likeliest_first);

        let temperature = f64::from(self.temperature.max(f32::MIN_POSITIVE));
        let mut total = 0.0;
        let running_totals = Vec::from_iter(tokens.iter().map(|&token| {
            total += (f64::from(logits[token] - logits[tokens[0]]) / temperature).exp();
            total
        }));
        let first_to_reach = |sum: f64| running_totals.partition_point(|&so_far| so_far < sum);
        let kept = running_totals[first_to_reach(f64::from(self.top_p) * total)];
        Ok(tokens[first_to_reach(draw * kept)] as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How often each token is picked by 1,000 even draws.
    fn counts(temperature: f32, top_k: usize, top_p: f32) -> [usize; 4] {
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
        let mut counts = [0; 4];
        for draw in 0..1000 {
            counts[Sampling { temperature, top_k, top_p }.pick(&logits, (f64::from(draw) + 0.5) / 1000.0).unwrap()
                as usize] += 1;
        }
        counts
    }

    #[test]
    fn tokens_come_with_their_chances() {
        assert_eq!(counts(0.0, 0, 1.0), [0, 1000, 0, 0]);
        assert_eq!(counts(1.0, 0, 1.0), [100, 400, 200, 300]);
        assert_eq!(counts(0.5, 9, 1.0), [33, 533, 134, 300]);
        assert_eq!(counts(1.0, 2, 1.0), [0, 571, 0, 429]);
        assert_eq!(counts(1.0, 0, 0.75), [0, 444, 222, 334]);
        assert_eq!(counts(1.0, 0, 0.0), [0, 1000, 0, 0]);
    }
}
