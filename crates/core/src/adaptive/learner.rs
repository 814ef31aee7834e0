//! The learner's state, and the feedback loop that keeps usage at the budget.

use super::allocation::{Demand, allocate_budget};
use super::class::{CLASS_COUNT, COUNT_BANDS, Class, LearnedTtl, find_group};
use super::history::{Clock, History, Slot, SlotLookup};
use super::reuse::{IdleKeys, IdleRanges, RANGE_COUNT, ReuseStats};
use crate::Millis;
use crate::ttl::{MemoryAttributes, Policy};

/// The history slots for each entry that fits the budget.
const SLOTS_PER_ENTRY: u64 = 4;
const MAX_SLOTS: u64 = 1 << 23;
/// The history slots whose reuse is measured, which bounds the work of a refit.
const SAMPLED_SLOTS: usize = 8192;
/// The half-life of reuse statistics, in sampled uses.
const STATS_HALF_LIFE_USES: f32 = 100_000.0;
/// Between these fractions of the budget, TTLs fall from the planned ones to the minimum.
const THROTTLE_START: f32 = 1.5;
const THROTTLE_END: f32 = 2.0;

/// The statistics of a class, with exponential decay.
#[derive(Debug)]
struct ClassStats {
    reuse: ReuseStats,
    class: Class,
    ttl: f32,
    /// How often a key was given this class's TTL, and the bytes of those keys.
    uses: f32,
    bytes: f32,
}

/// The learner. Keys are identified by a hash, sizes are in bytes, and times in milliseconds.
#[derive(Debug)]
pub struct Learner {
    budget: u64,
    entry_bytes: u64,
    policy: Policy,
    ranges: IdleRanges,
    history: History,
    classes: Vec<ClassStats>,
    /// The index of each class in `classes`, or `u8::MAX`.
    class_indexes: [u8; CLASS_COUNT],
    /// The time over which `uses` were counted.
    observed_time: f32,
    /// The idle time after which a key's access count is halved.
    count_half_life: f32,
    /// Uses since the last refit, the count that triggers the next, and the uses of sampled slots.
    uses: usize,
    refit_uses: usize,
    sampled_uses: f32,
    last_refit: Millis,
    last_usage_sample: Millis,
    /// The fraction of the budget in use at the last sample.
    usage_ratio: f32,
    /// The time integral of the unused fraction of the budget. It is negative after overuse.
    credit: f32,
    /// The time constant of the feedback loop.
    time_constant: f32,
    /// How long it has been learning.
    age: f32,
    /// The integral term: a factor on the bytes to allocate.
    gain: f32,
}

impl Learner {
    /// `budget` covers the learner's state and memories of about `entry_bytes` each.
    pub fn new(budget: u64, entry_bytes: u64, policy: &Policy, now: Millis) -> Self {
        let ranges = IdleRanges::new(policy);
        Self {
            budget,
            entry_bytes,
            policy: *policy,
            history: History::new(
                (budget / entry_bytes).saturating_mul(SLOTS_PER_ENTRY).min(MAX_SLOTS) as usize,
                SAMPLED_SLOTS,
            ),
            classes: Vec::new(),
            class_indexes: [u8::MAX; CLASS_COUNT],
            observed_time: 0.0,
            count_half_life: f32::MAX,
            uses: 0,
            refit_uses: 1,
            sampled_uses: 0.0,
            last_refit: now,
            last_usage_sample: now,
            usage_ratio: 0.0,
            credit: 0.0,
            time_constant: ranges.0[0],
            gain: 1.0,
            age: 0.0,
            ranges,
        }
    }

    /// Whether it was created for this budget, a similar entry size, and this policy.
    pub fn is_compatible(&self, budget: u64, entry_bytes: u64, policy: &Policy) -> bool {
        let get_parameters =
            |policy: &Policy| (policy.min_secs, policy.max_secs, policy.importance_multiplier);
        let is_similar_size = (self.entry_bytes / 3..=self.entry_bytes * 3).contains(&entry_bytes);
        self.budget == budget
            && is_similar_size
            && get_parameters(&self.policy) == get_parameters(policy)
    }

    /// The entry size that it was created for.
    pub fn entry_bytes(&self) -> u64 {
        self.entry_bytes
    }

    /// The bytes of its own state.
    pub fn state_bytes(&self) -> u64 {
        let classes = self.classes.capacity() * size_of::<ClassStats>();
        (size_of::<Self>() + classes + self.history.len() * size_of::<Slot>()) as u64
    }

    /// A read found the key. Returns its TTL from now, in seconds.
    pub fn record_hit(
        &mut self,
        key: u64,
        now: Millis,
        attributes: &MemoryAttributes,
        bytes: usize,
    ) -> u64 {
        self.record_use(key, now, attributes, bytes, true)
    }

    /// The key is being written. Returns its TTL in seconds.
    pub fn record_write(
        &mut self,
        key: u64,
        now: Millis,
        attributes: &MemoryAttributes,
        bytes: usize,
    ) -> u64 {
        self.record_use(key, now, attributes, bytes, false)
    }

    /// A read did not find the key, which a longer TTL may have kept.
    pub fn record_miss(&mut self, key: u64, now: Millis) {
        let now = Clock::new(now, &self.policy);
        let lookup = self.history.find_slot(key, now);
        if let Some(slot) = self.history.get(&lookup).filter(|_| lookup.is_found) {
            let count = self.record_interval(&lookup, now, true);
            let class = self.history.put(&lookup, now, slot.group(), count);
            self.get_class_stats(class);
        }
    }

    fn record_use(
        &mut self,
        key: u64,
        now: Millis,
        attributes: &MemoryAttributes,
        bytes: usize,
        is_read: bool,
    ) -> u64 {
        let now = Clock::new(now, &self.policy);
        let lookup = self.history.find_slot(key, now);
        let count = self.record_interval(&lookup, now, is_read);
        let class = self.history.put(&lookup, now, find_group(attributes), count);
        let stats = self.get_class_stats(class);
        (stats.uses, stats.bytes) = (stats.uses + 1.0, stats.bytes + bytes as f32);
        let ttl = stats.ttl;
        self.uses += 1;
        self.sampled_uses += f32::from(self.history.is_sampled(&lookup));
        self.throttle_ttl(ttl)
    }

    /// A new class starts with the TTL of the one with the nearest access count.
    fn get_class_stats(&mut self, class: Class) -> &mut ClassStats {
        if self.class_indexes[class.0] == u8::MAX {
            let nearest_class = self
                .classes
                .iter()
                .min_by_key(|stats| stats.class.count_band().abs_diff(class.count_band()));
            let ttl = nearest_class.map_or(0.0, |stats| stats.ttl);
            self.class_indexes[class.0] = self.classes.len() as u8;
            self.classes.reserve_exact(1);
            self.classes.push(ClassStats {
                reuse: ReuseStats::default(),
                class,
                ttl,
                uses: 0.0,
                bytes: 0.0,
            });
        }
        &mut self.classes[usize::from(self.class_indexes[class.0])]
    }

    /// Records the idle interval of the slot's current key, and returns the access count of its new
    /// key.
    fn record_interval(&mut self, lookup: &SlotLookup, now: Clock, is_read: bool) -> f32 {
        let Some(slot) = self.history.get(lookup) else { return 1.0 };
        if self.history.is_sampled(lookup) {
            let reuse = &mut self.classes[usize::from(self.class_indexes[slot.class().0])].reuse;
            reuse.record_idle_time(
                &self.ranges,
                slot.get_idle_time(now),
                lookup.is_found && is_read,
            );
        }
        match lookup.is_found {
            true => (slot.count() / (1.0 + slot.get_idle_time(now) / self.count_half_life)
                + f32::from(is_read))
            .max(1.0),
            false => 1.0,
        }
    }

    /// Converts to seconds. Far above the budget, TTLs fall at once, without waiting for a refit.
    fn throttle_ttl(&self, planned: f32) -> u64 {
        let scale =
            ((THROTTLE_END - self.usage_ratio) / (THROTTLE_END - THROTTLE_START)).clamp(0.0, 1.0);
        self.policy.clamp_ttl((planned * scale * scale / 1000.0 + 0.5) as u64)
    }

    /// The TTL of each class that has been seen.
    pub fn iter_learned_ttls(&self) -> impl Iterator<Item = LearnedTtl> {
        self.classes.iter().map(|stats| stats.class.to_learned_ttl(self.throttle_ttl(stats.ttl)))
    }

    /// Records the memory usage, and refits the TTLs if that is due.
    pub fn record_usage(&mut self, now: Millis, resident_bytes: u64) {
        let elapsed = now.saturating_sub(self.last_usage_sample) as f32;
        self.usage_ratio = (resident_bytes + self.state_bytes()) as f32 / self.budget as f32;
        let max_credit = 3.0 * self.time_constant;
        self.credit =
            (self.credit + (1.0 - self.usage_ratio) * elapsed).clamp(-max_credit, max_credit);
        self.last_usage_sample = now;
        let elapsed = now.saturating_sub(self.last_refit) as f32;
        if elapsed > 0.0
            && (self.uses >= self.refit_uses
                || (self.uses > 0 && elapsed > self.time_constant / 4.0))
        {
            self.refit_ttls(now, elapsed);
        }
    }

    fn refit_ttls(&mut self, now: Millis, elapsed: f32) {
        (self.observed_time, self.age) = (self.observed_time + elapsed, self.age + elapsed);
        let demands = self.estimate_demands(Clock::new(now, &self.policy));
        let available_bytes = (self.budget as f32 - self.state_bytes() as f32).max(0.0);
        // The TTL that would fill the budget if no key were reused.
        let turnover = available_bytes / demands.iter().map(|demand| demand.byte_rate).sum::<f32>();

        // The target compensates for earlier underuse and overuse, so the budget holds on average.
        let target_ratio = 1.0 + (self.credit / self.time_constant * 0.25).clamp(-0.17, 0.17);
        let error = (target_ratio - self.usage_ratio).clamp(-0.5, 0.5);
        self.gain = (self.gain * (error * 0.3 * (elapsed / self.time_constant).min(1.0)).exp())
            .clamp(0.25, 4.0);
        let ttls = allocate_budget(
            &demands,
            &self.ranges,
            available_bytes * target_ratio * self.gain * (error * 0.15).exp(),
        );
        // A TTL cannot be shortened later, so none is much longer than the observed time.
        let max_ttl = 2.0 * self.age.max(turnover);

        // Steady TTLs get more hits than ones that follow each burst, so the loop slows with age.
        self.time_constant = (self.age / 10.0).min(turnover * 400.0).max(turnover * 4.0);
        self.time_constant =
            self.time_constant.clamp(self.ranges.0[0], self.ranges.0[RANGE_COUNT - 1]);
        let uses: f32 = self.classes.iter().map(|stats| stats.uses).sum();
        self.count_half_life = 24.0 * self.history.len() as f32 * self.observed_time / uses;
        let decay = (-elapsed / self.time_constant).exp2();
        self.observed_time *= decay;
        for (stats, ttl) in self.classes.iter_mut().zip(ttls) {
            (stats.ttl, stats.uses, stats.bytes) =
                (ttl.min(max_ttl), stats.uses * decay, stats.bytes * decay);
        }
        self.refit_uses = (self.refit_uses * 2).min((self.history.len() / 32).max(32));
        (self.uses, self.sampled_uses, self.last_refit) = (0, 0.0, now);
    }

    /// The demand of each class, including the time of keys that are still idle. Also applies the
    /// decay.
    fn estimate_demands(&mut self, now: Clock) -> Vec<Demand> {
        let mut idle_keys = vec![IdleKeys::default(); self.classes.len()];
        for slot in self.history.iter_sampled_slots() {
            idle_keys[usize::from(self.class_indexes[slot.class().0])]
                .add(&self.ranges, slot.get_idle_time(now));
        }
        let decay = (-self.sampled_uses / STATS_HALF_LIFE_USES).exp2();
        let (mut all, mut bands) =
            (ReuseStats::default(), vec![ReuseStats::default(); COUNT_BANDS.len()]);
        let (mut class_reuse, mut uses, mut bytes) = (Vec::new(), 0.0, 0.0);
        for (stats, idle_keys) in self.classes.iter_mut().zip(idle_keys) {
            let mut combined = stats.reuse.clone();
            for (range, idle_keys) in idle_keys.sum_by_range(&self.ranges).into_iter().enumerate() {
                combined.time[range] = (combined.time[range] + idle_keys).max(0.0);
                stats.reuse.reuse_counts[range] *= decay;
                stats.reuse.time[range] = combined.time[range] * decay - idle_keys;
            }
            all.add(&combined);
            bands[stats.class.count_band()].add(&combined);
            class_reuse.push(combined);
            (uses, bytes) = (uses + stats.uses, bytes + stats.bytes);
        }
        let all = all.estimate_rates(&self.ranges);
        let bands: Vec<_> = bands.iter().map(|band| band.estimate_subset_rates(&all)).collect();
        let demand = |(stats, reuse): (&ClassStats, ReuseStats)| {
            let importance = (stats.class.importance_band() as f32 + 0.5) / 3.0;
            Demand {
                rates: reuse.estimate_subset_rates(&bands[stats.class.count_band()]),
                byte_rate: stats.bytes / self.observed_time,
                hit_value: (1.0 + importance * self.policy.importance_multiplier as f32)
                    * (stats.uses + 1.0)
                    / (stats.bytes + bytes / uses),
            }
        };
        self.classes.iter().zip(class_reuse).map(demand).collect()
    }
}
