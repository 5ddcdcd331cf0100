//! [`Transform`] and [`flashweld::Recode`].

use flashweld::{Device, FIRST_TOKENS, Heads, KvFormat, NO_PAGE, PAGE_TOKENS, Plan, Recoding, Side, Transform, f16};

use super::decode::coded_shapes;
use crate::{
    Approx, Case, Failure, Rig,
    data::{DevicePools, HostPools, Job, Random, Recoder, Row, UNUSED, plain_rows, reversed},
    reference,
};

/// What the rows of a page are like.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Kind {
    /// A sequence's first page, whose job names a page for its first tokens. They are outliers, as in real models.
    First,
    /// Its job names a page of first tokens that is not in the pool.
    FirstWithBadPage,
    Biased,
    Small,
    Large,
    /// One element of each row is far larger than the rest.
    Spiky,
    SomeZeros,
    Zeros,
    Tiny,
    Subnormal,
    NearLargest,
    AllLargest,
}

/// The kind of each page of the source.
const KINDS: [Kind; 12] = {
    use Kind::*;
    [First, FirstWithBadPage, Biased, Small, Large, Spiky, SomeZeros, Zeros, Tiny, Subnormal, NearLargest, AllLargest]
};
/// The pages of every pool: one for each kind, one of first tokens, and three that must stay as they are.
const PAGES: usize = KINDS.len() + 4;
/// The most that a page of rows that are about zero may decode to.
const ABOUT_ZERO: f64 = 1e-6;

pub(super) fn cases() -> Vec<Case> {
    let transforms = [(16, 1001), (64, 1), (80, 33), (96, 7), (128, 8), (192, 70), (256, 3), (512, 129)];
    let copies = [("f16", 3, 24), ("tq4,bf16", 2, 128)].map(|(format, kv, dim)| {
        let (heads, format) = (Heads { query: kv, kv, dim }, format.parse().expect("it is a format"));
        let plan = move |device: &Device| Recoder::plan(device, heads, format, Recoding::Copy);
        Case::new(name("copy", heads, format), plan, move |rig, plan| check_copy(rig, plan, heads, format))
    });
    let round_trips = coded_shapes().into_iter().map(|(heads, format)| {
        let plan = move |device: &Device| {
            let plan = |recoding| Recoder::plan(device, heads, format, recoding);
            Ok([plan(Recoding::Encode)?, plan(Recoding::Decode)?])
        };
        Case::new(name("round trip", heads, format), plan, move |rig, plans| {
            check_round_trip(rig, plans, heads, format)
        })
    });
    round_trips.chain(copies).chain(transforms.map(|(dim, rows)| transform_case(dim, rows))).collect()
}

fn name(what: &str, heads: Heads, format: KvFormat) -> String {
    format!("recode: {format} heads={} dim={} {what}", heads.kv, heads.dim)
}

fn transform_case(dim: usize, rows: usize) -> Case {
    let plan = move |device: &Device| {
        let plan = |inverse| Transform { rows, dim, inverse }.plan(device);
        Ok([plan(false)?, plan(true)?])
    };
    let body = move |rig: &mut Rig, [forward, backward]: &[Plan<Transform>; 2]| {
        let values = rig.random.bells(rows * dim);
        let exact: Vec<f64> = values.iter().copied().map(f64::from).collect();
        let (input, mut output, mut restored) =
            (rig.upload(&values)?, rig.output(values.len())?, rig.output(values.len())?);
        for (name, plan, inverse) in [("inverse", backward, true), ("forward", forward, false)] {
            plan.run(&rig.stream, input.view(), output.view_mut())?;
            let expected: Vec<Approx> = exact.chunks(dim).flat_map(|row| reference::transform(row, inverse)).collect();
            rig.expect(name, &output, &expected)?;
        }
        backward.run(&rig.stream, output.view(), restored.view_mut())?;
        let expected: Vec<Approx> = exact.iter().map(|&value| Approx { value, allowance: 1e-5 }).collect();
        rig.expect("there and back", &restored, &expected)
    };
    Case::new(format!("transform: dim={dim} rows={rows}"), plan, body)
}

/// A page of each kind, and jobs that move them among jobs that must be skipped.
fn source(heads: Heads, format: KvFormat, random: &mut Random) -> (HostPools, Vec<Job>, Vec<u32>) {
    let largest = f16::MAX.to_f32();
    let rows = |random: &mut Random, row: Row, elements: &mut [f32]| {
        plain_rows(random, row, elements);
        let (norm, spike) = (random.factor(), random.within(0..heads.dim));
        for (index, element) in elements.iter_mut().enumerate() {
            *element = match KINDS[row.position / PAGE_TOKENS] {
                Kind::First if row.position < FIRST_TOKENS => *element * 30.0,
                Kind::First | Kind::FirstWithBadPage => *element * norm,
                Kind::Biased => *element + 5.0 * ((index * index + row.kv_head) as f32).sin(),
                Kind::Small => *element / 256.0,
                Kind::Large => *element * 1000.0,
                Kind::Spiky => *element + if index == spike { 30.0 } else { 0.0 },
                Kind::SomeZeros => *element * f32::from(!row.position.is_multiple_of(3)),
                Kind::Zeros => 0.0,
                Kind::Tiny => 1e-30,
                Kind::Subnormal => *element * 6e-8,
                Kind::NearLargest => (*element * largest).clamp(-largest, largest),
                Kind::AllLargest => largest,
            };
        }
    };
    let mut pages: Vec<_> = (0..KINDS.len()).map(|page| page * PAGE_TOKENS..(page + 1) * PAGE_TOKENS).collect();
    pages.resize(PAGES, 0..0);
    let mut targets = random.permutation(PAGES);
    let [first, untouched @ ..]: [u32; 4] = targets.split_off(KINDS.len()).try_into().expect("four pages are left");
    let job = |(page, (kind, target)): (u32, (Kind, u32))| match kind {
        Kind::First => [page, target, first],
        Kind::FirstWithBadPage => [page, target, PAGES as u32],
        _ => [page, target, NO_PAGE],
    };
    let mut jobs: Vec<Job> = (0..).zip(KINDS.into_iter().zip(targets)).map(job).collect();
    // The offset of page 2³¹ wraps to 0 in 32 bits.
    for (index, bad) in [PAGES as u32, 1 << 31, NO_PAGE].into_iter().enumerate() {
        jobs.insert(2 * index + 1, [bad, untouched[index], NO_PAGE]);
        jobs.insert(index, [index as u32, bad, untouched[index]]);
    }
    (HostPools::new(heads, format, &pages, random, rows), jobs, untouched.into())
}

/// Runs jobs into new pools twice, and returns them if both runs agree and leave the `untouched` pages alone.
fn recode(
    rig: &Rig,
    (what, recoder): (&str, &Recoder),
    (jobs, source): (&[Job], &DevicePools),
    target: (Heads, KvFormat),
    untouched: &[u32],
) -> Result<(DevicePools, [Vec<u16>; 2]), Failure> {
    let run = || -> Result<_, Failure> {
        let mut pools = DevicePools::unused(rig, target, PAGES, 0)?;
        recoder.run(rig, jobs, source, &mut pools)?;
        Ok((pools.download(rig)?, pools))
    };
    let ((sides, pools), (again, _)) = (run()?, run()?);
    for (side, (bits, again)) in Side::BOTH.into_iter().zip(sides.iter().zip(again)) {
        let len = bits.len() / PAGES;
        let fault = |page, fault| Err(Failure::Mismatch(format!("{what}: page {page} of the {side:?} {fault}")));
        if let Some(index) = bits.iter().zip(again).position(|(&first, second)| first != second) {
            return fault(index / len, "differs between two runs");
        }
        let is_written = |page: &usize| bits[page * len..][..len].iter().any(|&bits| bits != UNUSED);
        if let Some(page) = untouched.iter().map(|&page| page as usize).find(is_written) {
            return fault(page, "was written, but no sound job names it");
        }
    }
    Ok((pools, sides))
}

fn is_sound(job: &Job) -> bool {
    job[..2].iter().all(|&page| (page as usize) < PAGES)
}

fn check_copy(rig: &mut Rig, recoder: &Recoder, heads: Heads, format: KvFormat) -> Result<(), Failure> {
    let (source, jobs, _) = source(heads, format, &mut rig.random);
    let targets: Vec<u32> = jobs.iter().filter(|job| is_sound(job)).map(|job| job[1]).collect();
    let untouched: Vec<u32> = (0..PAGES as u32).filter(|page| !targets.contains(page)).collect();
    let uploaded = source.upload(rig, 0)?;
    let (_, sides) = recode(rig, ("copy", recoder), (&jobs, &uploaded), (heads, format.exact()), &untouched)?;
    let copied = HostPools { sides, ..source }.select(&targets);
    each_page(|page, _| {
        Side::BOTH.into_iter().try_for_each(|side| source.expect_exact(&copied, page, side, PAGE_TOKENS))
    })
}

fn check_round_trip(
    rig: &mut Rig,
    [encoder, decoder]: &[Recoder; 2],
    heads: Heads,
    format: KvFormat,
) -> Result<(), Failure> {
    let (source, jobs, untouched) = source(heads, format, &mut rig.random);
    let (coded, _) = recode(rig, ("encode", encoder), (&jobs, &source.upload(rig, 0)?), (heads, format), &untouched)?;
    let beyond: Vec<u32> = (KINDS.len() as u32..PAGES as u32).collect();
    let (_, sides) = recode(rig, ("decode", decoder), (&reversed(&jobs), &coded), (heads, format.exact()), &beyond)?;
    let decoded = HostPools { sides, ..source };

    let check = |page: usize, kind| {
        let limit = match kind {
            Kind::Zeros | Kind::Tiny | Kind::Subnormal => ABOUT_ZERO,
            Kind::NearLargest | Kind::AllLargest => f64::MAX,
            Kind::First => return source.expect_round_trip(rig, &decoded, format, page, FIRST_TOKENS),
            _ => return source.expect_round_trip(rig, &decoded, format, page, 0),
        };
        for (side, kv_head) in Side::BOTH.into_iter().flat_map(|side| (0..heads.kv).map(move |head| (side, head))) {
            for row in (0..PAGE_TOKENS).map(|position| Row { side, position, kv_head }) {
                let peak = decoded.floats(page, row).into_iter().map(f64::abs).max_by(f64::total_cmp);
                rig.expect_at_most(&format!("the largest element of {row:?}"), peak.unwrap_or(0.0), limit)?;
            }
        }
        Ok(())
    };
    each_page(check)
}

/// Checks the page of each kind, and reports all that fail.
fn each_page(check: impl Fn(usize, Kind) -> Result<(), Failure>) -> Result<(), Failure> {
    let fault = |(page, kind)| Some(format!("the {kind:?} page: {}", check(page, kind).err()?));
    let faults: Vec<String> = KINDS.into_iter().enumerate().filter_map(fault).collect();
    if faults.is_empty() { Ok(()) } else { Err(Failure::Mismatch(faults.join("\n      "))) }
}
