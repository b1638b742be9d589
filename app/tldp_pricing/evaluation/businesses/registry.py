"""The simulated businesses by name."""

from tldp_pricing.evaluation.businesses import catalogues, single_product

BUSINESSES = {
    "insurance": single_product.INSURANCE,
    "software": single_product.SOFTWARE,
    "car-rental": single_product.CAR_RENTAL,
    "delivery": single_product.DELIVERY,
    "course": single_product.COURSE,
    "spare-parts": catalogues.SPARE_PARTS,
    "garden-centre": catalogues.GARDEN_CENTRE,
    "tours": catalogues.TOURS,
    "ski-shop": catalogues.SKI_SHOP,
}
