//! Checks the operations on whole rows.

use super::kit::Kit;
use super::trial::{Outcome, Trial};
use crate::{Activation, Columns, Norm, NormKind, Placement, Pointwise, ZERO_ROW, reference};

pub fn moving(trial: &Trial<'_>) -> Outcome {
    for &width in trial.cases(2, &[3, 24, 1, 700, 4104]) {
        let backend = trial.backend;
        let x = trial.noise(1, 3 * width);
        // An expected row is a weighted sum of the three rows of `x`.
        let row = |factors: [f32; 3]| {
            (0..width)
                .map(|at| (0..3).map(|row| factors[row] * x[row * width + at]).sum())
                .collect::<Vec<f32>>()
        };
        let mut all = trial.matrix(&x, width);
        let mut two = trial.output(2 * width);
        backend.gather_rows(&all, &[2, ZERO_ROW], &mut two);
        backend.scatter_rows(&two, &[0, 2], Placement::Add, &mut all);
        backend.scatter_rows(&two, &[1, 2], Placement::Replace, &mut all);
        backend.add(&trial.matrix(&x, width), &mut all);
        let expected = [[2.0, 0.0, 1.0], [0.0, 1.0, 1.0], [0.0, 0.0, 1.0]]
            .map(row)
            .concat();
        // The first row has been stored twice.
        trial.compare(&all, &expected, 1e-6 + trial.storage_error(), width)?;
        if let Some(accelerator) = backend.accelerator() {
            let input = trial.matrix(&x, width);
            accelerator.copy_rows(&input, &[2, 1], &[1, 0], Placement::Replace, &mut two);
            trial.compare(&two, &x[width..], 0.0, ("copied", width))?;
        }
    }
    Ok(())
}

pub fn gating(trial: &Trial<'_>) -> Outcome {
    const FIRST: usize = 8;
    let cases = [
        (21, Some(Activation::Sigmoid)),
        (4104, Some(Activation::Silu)),
        (16, None),
    ];
    for &case @ (width, activation) in trial.cases(1, &cases) {
        let factors = trial.noise(1, 3 * (FIRST + width));
        let mut x = trial.noise(2, 3 * width);
        let mut out = trial.matrix(&x, width);
        let columns = Columns {
            matrix: &trial.matrix(&factors, FIRST + width),
            first: FIRST,
        };
        trial.backend.multiply(columns, activation, &mut out);
        let used = factors.chunks(FIRST + width).flat_map(|row| &row[FIRST..]);
        for (x, &factor) in x.iter_mut().zip(used) {
            *x *= activation.map_or(factor, |activation| reference::activate(activation, factor));
        }
        trial.compare(&out, &x, 2e-6, case)?;
    }
    Ok(())
}

pub fn streams(trial: &Trial<'_>) -> Outcome {
    const ROWS: usize = 3;
    for &case @ (count, width) in trial.cases(1, &[(3, 21), (4, 4104)]) {
        let input = trial.noise(1, ROWS * width);
        let factors = trial.noise(2, ROWS * count);
        let mut expected = trial.noise(3, ROWS * count * width);
        let mut streams = trial.matrix(&expected, count * width);
        for (index, value) in expected.iter_mut().enumerate() {
            let stream = index / width;
            *value += factors[stream] * input[stream / count * width + index % width];
        }
        let input = trial.matrix(&input, width);
        let factors = trial.matrix(&factors, count);
        trial.backend.add_to_streams(&input, &factors, &mut streams);
        trial.compare(&streams, &expected, 2e-7, case)?;
    }
    Ok(())
}

pub fn pointwise(trial: &Trial<'_>) -> Outcome {
    let clamp = Pointwise::Clamp {
        min: -0.25,
        max: 0.5,
    };
    let functions = [Pointwise::Scale(-1.5), clamp, Pointwise::SoftCap(0.75)];
    for &(first, width) in trial.cases(1, &[(3, 21), (8, 4104), (0, 1)]) {
        for function in functions {
            let case = (function, first, width);
            let x = trial.noise(1, 3 * width);
            let mapped: Vec<f32> = x.iter().map(|&x| reference::map(function, x)).collect();
            let mut input = trial.matrix(&x, width);

            let out_width = first + width + 8;
            let mut expected = trial.noise(2, 3 * out_width);
            let mut out = trial.matrix(&expected, out_width);
            for (row, mapped) in expected.chunks_mut(out_width).zip(mapped.chunks(width)) {
                row[first..][..width].copy_from_slice(mapped);
            }
            trial
                .backend
                .map_to_columns(function, &input, first, &mut out);
            trial.compare(&out, &expected, 2e-6, case)?;

            trial.backend.map(function, &mut input);
            trial.compare(&input, &mapped, 2e-6, case)?;
        }
    }
    Ok(())
}

pub fn norms(trial: &Trial<'_>) -> Outcome {
    for &(rows, size) in trial.cases(2, &[(2, 13), (1, 264), (1, 1), (5, 577), (2, 8195)]) {
        check_norm(trial, rows, size, NormKind::Rms, 1)?;
        check_norm(trial, rows, size, NormKind::Layer, 1)?;
        check_norm(trial, rows, size, NormKind::Layer, 3)?;
    }
    Ok(())
}

/// Normalises whole rows of `size` values, and then three heads within wider rows. The heads share
/// one row of weights, or have one each.
fn check_norm(
    trial: &Trial<'_>,
    rows: usize,
    size: usize,
    kind: NormKind,
    weight_rows: usize,
) -> Outcome {
    let backend = trial.backend;
    let case = (kind, weight_rows);
    let scale = trial.noise(2, weight_rows * size);
    let shift = (kind == NormKind::Layer).then(|| trial.noise(3, weight_rows * size));
    let norm = Norm {
        kind,
        epsilon: 1e-2,
        scale: trial.matrix(&scale, size),
        shift: shift.as_ref().map(|shift| trial.matrix(shift, size)),
    };
    let normal = |values: &[f32], head: usize| {
        let first = head % weight_rows * size;
        let shift = shift.as_ref().map(|shift| &shift[first..]);
        reference::norm(values, kind, 1e-2, &scale[first..], shift)
    };
    let width = 3 * size + 7;
    let noise = trial.noise(1, rows * width);
    let mut x = trial.stored(noise.iter().map(|x| 3.0 * x + 2.0).collect());

    let whole = &x[..rows * size];
    let mut out = trial.output(rows * size);
    backend.norm(&trial.matrix(whole, size), &norm, &mut out);
    let expected: Vec<f32> = whole.chunks(size).flat_map(|row| normal(row, 0)).collect();
    trial.compare(&out, &expected, 4e-6, (size, case))?;

    let columns = 5..5 + 3 * size;
    let mut matrix = trial.matrix(&x, width);
    backend.norm_heads(&mut matrix, columns.clone(), &norm);
    for row in x.chunks_mut(width) {
        for (head, values) in row[columns.clone()].chunks_mut(size).enumerate() {
            values.copy_from_slice(&normal(values, head));
        }
    }
    trial.compare(&matrix, &x, 4e-6, ("heads", size, case))
}

pub fn group_norm(trial: &Trial<'_>) -> Outcome {
    for &case @ (rows, groups, size) in trial.cases(1, &[(5, 2, 3), (301, 3, 7)]) {
        let width = groups * size;
        let x = trial.noise(1, rows * width);
        let scale = trial.noise(2, width);
        let shift = trial.noise(3, width);
        let mut expected = x.clone();
        for group in 0..groups {
            let members: Vec<usize> = (0..x.len())
                .filter(|index| index % width / size == group)
                .collect();
            let pick = |values: &[f32]| {
                members
                    .iter()
                    .map(|index| values[index % values.len()])
                    .collect::<Vec<_>>()
            };
            let normed = reference::norm(
                &pick(&x),
                NormKind::Layer,
                1e-2,
                &pick(&scale),
                Some(&pick(&shift)),
            );
            for (&index, normed) in members.iter().zip(normed) {
                expected[index] = reference::activate(Activation::Silu, normed);
            }
        }
        let norm = Norm {
            kind: NormKind::Layer,
            epsilon: 1e-2,
            scale: trial.matrix(&scale, width),
            shift: Some(trial.matrix(&shift, width)),
        };
        let mut out = trial.output(x.len());
        trial.backend.norm_groups(
            &trial.matrix(&x, width),
            groups,
            &norm,
            Some(Activation::Silu),
            &mut out,
        );
        trial.compare(&out, &expected, 2e-6, case)?;
    }
    Ok(())
}

pub fn rotation(trial: &Trial<'_>) -> Outcome {
    for &(heads, size) in trial.cases(1, &[(3, 20), (1, 2), (32, 72)]) {
        let width = (heads + 1) * size;
        let mut x = trial.noise(1, 3 * width);
        let angles = trial.noise(2, 3 * size);
        let mut matrix = trial.matrix(&x, width);
        trial
            .backend
            .rotate(&mut matrix, heads, &trial.matrix(&angles, size));
        for (row, angles) in x.chunks_mut(width).zip(angles.chunks(size)) {
            for head in row.chunks_mut(size).take(heads) {
                head.copy_from_slice(&reference::rotate(head, angles));
            }
        }
        trial.compare(&matrix, &x, 1e-6, (heads, size))?;
    }
    Ok(())
}

pub fn all_reduce(ranks: &[Trial<'_>]) -> Outcome {
    const WIDTH: usize = 67;
    let mut sums = vec![0.0; 3 * WIDTH];
    let mut matrices = Vec::new();
    for (rank, seed) in ranks.iter().zip(0..) {
        let values = rank.noise(seed, sums.len());
        matrices.push(rank.matrix(&values, WIDTH));
        for (sum, value) in sums.iter_mut().zip(values) {
            *sum += value;
        }
    }
    let backends = ranks.iter().map(|rank| rank.backend);
    let mut parts: Vec<_> = backends.zip(&mut matrices).collect();
    ranks[0].backend.all_reduce(&mut parts);
    for (rank, matrix) in ranks.iter().zip(&matrices) {
        let tolerance = 1e-6 + ranks.len() as f32 * rank.storage_error();
        rank.compare(matrix, &sums, tolerance, ranks.len())?;
    }
    Ok(())
}
