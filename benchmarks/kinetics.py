"""The gradient of a stiff reaction network through solve_ivp: `python benchmarks/kinetics.py`."""

import casadi
import numpy as np
from scipy.integrate import solve_ivp
from timing import figure, print_table, race

import gradrules as gr

TIMES = np.geomspace(1e-3, 10, 30)
RTOL, ATOL = 1e-6, 1e-9
SIZES = [(20, 60), (100, 600)]


class Network:
    """Random reactions A -> C and A + B -> C + D, with rates over six orders of magnitude."""

    def __init__(self, species, reactions):
        rng = np.random.default_rng(0)
        self.a, b, c, d = rng.integers(0, species, (4, reactions))
        # A reaction of one molecule takes its second from a further species, which stays at 1.
        self.b, d = np.where(rng.random(reactions) < 0.5, [b, d], species)
        change = np.zeros((species + 1, reactions))
        for partners, sign in ((self.a, -1), (self.b, -1), (c, 1), (d, 1)):
            np.add.at(change, (partners, np.arange(reactions)), sign)
        self.change, self.start = change[:species], rng.uniform(0.1, 1, species)
        self.log_rates = np.log(10) * rng.uniform(-2, 4, reactions)

    def loss(self, log_rates, method):
        rates, change, a, b = np.exp(log_rates), self.change, self.a, self.b

        def slope(t, y):
            amounts = np.append(y, 1.0)
            return change @ (rates * amounts[a] * amounts[b])

        solution = solve_ivp(slope, (0, 10), self.start, method, TIMES, rtol=RTOL, atol=ATOL)
        return np.sum(solution.y**2)

    def in_casadi(self):
        """The same gradient from CVODES' adjoint, with the model written in CasADi's symbols."""
        y, p = casadi.SX.sym("y", len(self.start)), casadi.SX.sym("p", len(self.log_rates))
        amounts = casadi.vertcat(y, 1)
        flows = p * amounts[self.a.tolist()] * amounts[self.b.tolist()]
        problem = {"x": y, "p": p, "ode": casadi.sparsify(casadi.DM(self.change)) @ flows}
        options = {"reltol": RTOL, "abstol": ATOL, "max_num_steps": 100_000}
        solve = casadi.integrator("solve", "cvodes", problem, 0, TIMES, options)
        x = casadi.MX.sym("x", len(self.log_rates))
        loss = casadi.sumsqr(solve(x0=self.start, p=casadi.exp(x))["xf"])
        gradient = casadi.Function("gradient", [x], [casadi.gradient(loss, x)])
        return lambda x: np.ravel(gradient(x))


def row(species, reactions, method):
    network = Network(species, reactions)
    x, loss = network.log_rates, lambda x: network.loss(x, method)
    eager = gr.gradient(gr.overdub(loss))
    functions = {
        "plain": loss,
        "eager": eager,
        "prepared": gr.prepare(eager),
        "CasADi": network.in_casadi(),
    }
    theirs = functions["CasADi"](x)
    for name in ("eager", *["prepared"] * 12):  # by which its inner loop has been compiled
        np.testing.assert_allclose(functions[name](x), theirs, 0, 1e-3 * np.abs(theirs).max())
    times = race({name: lambda f=f: f(x) for name, f in functions.items()}, rounds=5)
    ratios = [figure(times[name] / times["plain"]) for name in ("eager", "prepared", "CasADi")]
    return [str(reactions), str(species), method, figure(1e3 * times["plain"]), *ratios]


if __name__ == "__main__":
    header = ["Rates", "Species", "Method", "Plain solve (ms)", "Eager", "Prepared", "CasADi"]
    print_table(header, (row(*size, method) for size in SIZES for method in ("LSODA", "BDF")))
