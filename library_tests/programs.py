"""A program for each library, written as for one device. Each gives a loss or a state."""

import dataclasses

import diffrax
import dinosaur
import e3nn_jax as e3nn
import equinox as eqx
import exponax
import interpax
import jax
import jax.numpy as jnp
import jax_cfd.base as cfd
import jraph
import lineax
import numpy as np
import optimistix


def reaction_diffusion(u, rate):
    """An ODE solve with adaptive steps, and its checkpointed gradient."""

    def change(t, u, rate):
        return rate * (jnp.roll(u, 1, 0) - 2 * u + jnp.roll(u, -1, 0)) + jnp.sin(u)

    steps = diffrax.PIDController(rtol=1e-4, atol=1e-6)
    term, solver = diffrax.ODETerm(change), diffrax.Tsit5()
    solution = diffrax.diffeqsolve(term, solver, 0, 1, 0.1, u, rate, stepsize_controller=steps)
    return (solution.ys**2).mean()


def screened_poisson(source, rate):
    """Conjugate gradients with no matrix."""

    def apply(u):
        return (2 + rate) * u - jnp.roll(u, 1, 0) - jnp.roll(u, -1, 0)

    like = jax.ShapeDtypeStruct(source.shape, source.dtype)
    operator = lineax.FunctionLinearOperator(apply, like, lineax.positive_semidefinite_tag)
    return (lineax.linear_solve(operator, source, lineax.CG(1e-6, 1e-6)).value ** 2).mean()


def implicit_step(u, rate):
    """Newton's method around GMRES, differentiated at its root."""

    def residual(v, rate):
        return v + 0.1 * v**3 - rate * (jnp.roll(v, 1, 0) - 2 * v + jnp.roll(v, -1, 0)) - u

    linear = lineax.GMRES(1e-5, 1e-5, restart=8)
    newton = optimistix.Newton(1e-5, 1e-5, linear_solver=linear)
    adjoint = optimistix.ImplicitAdjoint(linear)
    return (optimistix.root_find(residual, newton, u, rate, adjoint=adjoint).value ** 2).mean()


def turbulence(vorticity):
    """Three pseudo-spectral steps of the Navier-Stokes equations in 2-D."""
    stepper = exponax.stepper.NavierStokesVorticity(2, 6.28, vorticity.shape[-1], 0.01)
    return (exponax.repeat(stepper, 3)(vorticity) ** 2).mean()


def staggered_flow(u, v):
    """A finite-volume step of the Navier-Stokes equations, with its pressure solve."""
    grid = cfd.grids.Grid(u.shape, domain=((0, 6.28), (0, 6.28)))
    periodic = cfd.boundaries.periodic_boundary_conditions(2)
    velocity = cfd.initial_conditions.wrap_variables((u, v), grid, (periodic, periodic))
    step = cfd.equations.semi_implicit_navier_stokes(1.0, 1e-3, 1e-3, grid)
    return sum((part.data**2).mean() for part in step(velocity))


def message_passing(nodes, edges, weights, senders, receivers):
    """An interaction network, with attention over each node's edges."""
    counts = jnp.array([len(nodes)]), jnp.array([len(edges)])
    graph = jraph.GraphsTuple(nodes, edges, receivers, senders, None, *counts)
    layer = jraph.GraphNetwork(
        update_edge_fn=lambda edge, start, end, _: jnp.tanh((edge + start - end) @ weights),
        update_node_fn=lambda node, sent, received, _: node + jnp.tanh(received @ weights),
        attention_logit_fn=lambda edge, start, end, _: (start * end).mean(1, keepdims=True),
        attention_reduce_fn=jnp.multiply,
    )
    return (layer(layer(graph)).nodes ** 2).mean()


def forces(positions, weights, senders, receivers):
    """A loss on the forces of an equivariant energy, so a second derivative."""

    def energy(positions):
        bonds = e3nn.IrrepsArray("1o", positions[senders] - positions[receivers])
        harmonics = e3nn.spherical_harmonics("0e + 1o + 2e", bonds, normalize=True)
        atoms = e3nn.scatter_sum(harmonics, dst=receivers, output_size=len(positions))
        scalars = e3nn.tensor_product(atoms, atoms, filter_ir_out="0e")
        return jnp.tanh(0.1 * scalars.array @ weights).sum()

    return (jax.grad(energy)(positions) ** 2).mean()


def finite_elements(load, stiffness):
    """Conjugate gradients on a matrix from `jshard.graph.shard_matrix`."""
    displacement, _ = jax.scipy.sparse.linalg.cg(lambda x: stiffness @ x, load, tol=1e-6)
    return (displacement**2).mean()


def surrogate(field, model):
    """A module with its activation functions, and a run-time check."""
    field = eqx.error_if(field, jnp.isnan(field).any(), "The field has a NaN.")
    return (model(field) ** 2).mean()


def table_lookup(points, table):
    """Bicubic interpolation in a table, at sharded points."""
    x, y = (jnp.linspace(-5, 5, n) for n in table.shape[:2])
    return (interpax.interp2d(points[:, 0], points[:, 1], x, y, table, "cubic") ** 2).mean()


def atmosphere(state):
    """A semi-implicit time step of the primitive equations, on spherical harmonics."""
    grid = dinosaur.spherical_harmonic.Grid.T42()
    # Otherwise jax.jit holds 42 copies of one table, which flatters jshard's share.
    grid = dataclasses.replace(grid, basis_as_jax_arrays=True)
    levels = dinosaur.sigma_coordinates.SigmaCoordinates.equidistant(16)
    equations = dinosaur.primitive_equations.PrimitiveEquationsSigma(
        reference_temperature=np.linspace(220, 290, 16),
        orography=1e-6 * grid.mask,
        coords=dinosaur.coordinate_systems.CoordinateSystem(grid, levels),
        physics_specs=dinosaur.units.SimUnits.from_si(),
    )
    step = dinosaur.time_integration.imex_rk_sil3(equations, time_step=0.1)
    damp = dinosaur.time_integration.exponential_step_filter(grid, 0.1)
    return dinosaur.time_integration.step_with_filters(step, [damp])(state)


def classification(image, vit):
    """Hugging Face's Flax ViT, whose attention scores are never stored."""
    return -jax.nn.log_softmax(vit(image).logits)[:, 0].mean()
