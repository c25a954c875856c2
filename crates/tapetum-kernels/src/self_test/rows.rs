//! Operations on whole rows.

use super::{Kit, Outcome, Trial};
use crate::{Activation, Norm, NormKind, Placement, ZERO_ROW, reference};

pub fn moving(trial: &Trial<'_>) -> Outcome {
    for &width in trial.cases(2, &[3, 24, 1, 700, 4104]) {
        let backend = trial.backend;
        let x = trial.noise(1, 3 * width);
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
        trial.compare(&all, &expected, 1e-6 + trial.storing(), width)?;
        if let Some(accelerator) = backend.accelerator() {
            accelerator.copy_rows(
                &trial.matrix(&x, width),
                &[2, 1],
                &[1, 0],
                Placement::Replace,
                &mut two,
            );
            trial.compare(&two, &x[width..], 0.0, ("copied", width))?;
        }
    }
    Ok(())
}

pub fn norms(trial: &Trial<'_>) -> Outcome {
    for &(rows, size) in trial.cases(2, &[(2, 13), (1, 264), (1, 1), (5, 577), (2, 8195)]) {
        for case @ (kind, weight_rows) in [
            (NormKind::Rms, 1),
            (NormKind::Layer, 1),
            (NormKind::Layer, 3),
        ] {
            let scale = trial.noise(2, weight_rows * size);
            let shift = trial.noise(3, weight_rows * size);
            let is_shifted = kind == NormKind::Layer;
            let norm = Norm {
                kind,
                epsilon: 1e-2,
                scale: trial.matrix(&scale, size),
                shift: is_shifted.then(|| trial.matrix(&shift, size)),
            };
            let normal = |values: &[f32], head: usize| {
                let first = head % weight_rows * size;
                reference::norm(
                    values,
                    kind,
                    1e-2,
                    &scale[first..],
                    is_shifted.then(|| &shift[first..]),
                )
            };
            let width = 3 * size + 7;
            let mut x = trial.stored(
                trial
                    .noise(1, rows * width)
                    .iter()
                    .map(|x| 3.0 * x + 2.0)
                    .collect(),
            );
            let whole = &x[..rows * size];
            let mut out = trial.output(rows * size);
            trial
                .backend
                .norm(&trial.matrix(whole, size), &norm, &mut out);
            trial.compare(
                &out,
                &whole
                    .chunks(size)
                    .flat_map(|row| normal(row, 0))
                    .collect::<Vec<_>>(),
                4e-6,
                (size, case),
            )?;

            let mut matrix = trial.matrix(&x, width);
            trial
                .backend
                .norm_heads(&mut matrix, 5..5 + 3 * size, &norm);
            for row in x.chunks_mut(width) {
                row[5..]
                    .chunks_mut(size)
                    .take(3)
                    .enumerate()
                    .for_each(|(head, values)| values.copy_from_slice(&normal(values, head)));
            }
            trial.compare(&matrix, &x, 4e-6, ("heads", size, case))?;
        }
    }
    Ok(())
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
            members.iter().zip(normed).for_each(|(&at, normed)| {
                expected[at] = reference::activate(Activation::Silu, normed)
            });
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
            row.chunks_mut(size)
                .take(heads)
                .for_each(|head| head.copy_from_slice(&reference::rotate(head, angles)));
        }
        trial.compare(&matrix, &x, 1e-6, (heads, size))?;
    }
    Ok(())
}

pub fn all_reduce(ranks: &[Trial<'_>]) -> Outcome {
    let values: Vec<Vec<f32>> = ranks
        .iter()
        .zip(0..)
        .map(|(rank, seed)| rank.noise(seed, 3 * 67))
        .collect();
    let mut matrices: Vec<_> = ranks
        .iter()
        .zip(&values)
        .map(|(rank, values)| rank.matrix(values, 67))
        .collect();
    ranks[0].backend.all_reduce(
        &mut ranks
            .iter()
            .map(|rank| rank.backend)
            .zip(&mut matrices)
            .collect::<Vec<_>>(),
    );
    let sums: Vec<f32> = (0..3 * 67)
        .map(|at| values.iter().map(|values| values[at]).sum())
        .collect();
    ranks.iter().zip(&matrices).try_for_each(|(rank, matrix)| {
        rank.compare(
            matrix,
            &sums,
            1e-6 + ranks.len() as f32 * rank.storing(),
            ranks.len(),
        )
    })
}
