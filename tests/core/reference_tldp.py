"""A slow reference implementation of Algorithm 1 of the paper, line for line, on a list of prices from 0 to 1.

It adds only what the paper leaves unspecified: the ball that an observation is assigned to when several of the same
radius contain it, and the distance between category levels and to a missing value.
"""

import math
from dataclasses import dataclass

from tldp_core.random import draw_uniform


@dataclass(eq=False)
class Ball:
    center: tuple
    radius: float
    source_count: int
    observation_count: int
    reward_sum: float


def compute_axis_distance(first, second):
    if math.isnan(first) or math.isnan(second):
        return 0 if math.isnan(first) and math.isnan(second) else 1
    return min(abs(first - second), 1)


class ReferenceTldp:
    """`source_rows` is a list of (point, reward), where a point is the covariates followed by the price."""

    def __init__(self, covariate_count, source_rows, prices, constants):
        self.source_rows, self.prices, self.c_i = source_rows, prices, constants.c_i
        d, n_q, n_p = covariate_count, constants.horizon, len(source_rows)
        effective_source_size = (constants.kappa * n_p) ** ((d + 3) / (d + 3 + constants.gamma))
        effective_size = n_q + effective_source_size
        self.log_term = math.log(max(n_q, effective_source_size))
        self.min_radius = constants.c_r * (math.log(effective_size) / effective_size) ** (1 / (d + 3))  # Equation 12
        self.root = Ball((0.5,) * (d + 1), 0.5, n_p, n_p, sum(reward for _, reward in source_rows))
        self.active_balls = [self.root]  # Line 2

    def compute_distance(self, ball, point):
        distance = max(map(compute_axis_distance, ball.center, point))
        return min(distance, 0.5) if ball is self.root or point is self.root.center else distance

    def contains_point(self, ball, point):
        return self.compute_distance(ball, point) <= ball.radius

    def compute_domains(self, covariates, price_indices):  # Equation 6
        domains = {ball: [] for ball in self.active_balls}
        candidates = [ball for ball in self.active_balls if self.contains_point(ball, (*covariates, ball.center[-1]))]
        for price_index in price_indices:
            point = (*covariates, self.prices[price_index])
            containing_balls = [ball for ball in candidates if self.contains_point(ball, point)]
            for ball in containing_balls:
                if not any(other.radius < ball.radius for other in containing_balls):
                    domains[ball].append(price_index)
        return {ball: domain for ball, domain in domains.items() if domain}

    def compute_pre_index(self, ball):  # Equations 7 and 9
        if not ball.observation_count:
            return math.inf
        confidence_radius = 2 * math.sqrt(self.log_term / ball.observation_count)
        return ball.reward_sum / ball.observation_count + self.c_i * ball.radius + confidence_radius

    def compute_ucb_index(self, ball):  # Equation 8
        return self.c_i * ball.radius + min(
            self.compute_pre_index(other) + self.c_i * self.compute_distance(other, ball.center)
            for other in self.active_balls
        )

    def is_zoom_due(self, ball):  # Line 8, with equations 10 and 11
        omega = math.ceil(self.log_term / ball.radius**2)
        required_count = 0 if omega < ball.source_count else omega
        return ball.observation_count - ball.source_count >= required_count and ball.radius >= 2 * self.min_radius

    def run_round(self, covariates, allowed_indices, random_key, get_reward):
        domains = self.compute_domains(covariates, allowed_indices)  # Line 5
        ucb_indices = {ball: self.compute_ucb_index(ball) for ball in domains}
        best_balls = [ball for ball in domains if ucb_indices[ball] == max(ucb_indices.values())]
        selected = best_balls[int(draw_uniform(random_key, 0) * len(best_balls))]  # Line 6
        price_index = domains[selected][int(draw_uniform(random_key, 1) * len(domains[selected]))]  # Line 7
        selected = next(ball for ball in best_balls if price_index in domains[ball])  # The oldest ball wins a tie.
        while self.is_zoom_due(selected):
            selected = Ball((*covariates, self.prices[price_index]), selected.radius / 2, 0, 0, 0)  # Line 9
            self.active_balls.append(selected)
            rewards = [reward for point, reward in self.source_rows if self.contains_point(selected, point)]
            selected.source_count = selected.observation_count = len(rewards)  # Line 10, with equation 5
            selected.reward_sum = sum(rewards)
        selected.observation_count += 1  # Line 15
        selected.reward_sum += get_reward(price_index)
        return price_index
