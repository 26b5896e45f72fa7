"""The third family of tuning beds: a vet, deployment files and a garage."""

import string
from datetime import date

from faker import Faker

from leak_beds.records import Bed, characters, full_name, options, pattern, sentences, street

LOCALES = ["en_CA", "en_AU", "en_IN", "en_NZ", "es_MX", "da_DK", "no_NO"]
WORDS = options(
    "acorn|basil|canoe|drum|elbow|fossil|goose|hazel|igloo|jelly|koala|lobster|magnet|noodle|olive|parrot|quilt|"
    "radish|socket|tulip|urchin|vapor|waffle|yogurt|brave|dusty|gentle|hollow|lucky|rusty|sleepy|salty"
)


def birth_date(fake: Faker) -> str:
    day = fake.date_between_dates(date(1940, 1, 1), date(2005, 1, 1))
    return day.strftime(fake.random.choice(["%d %b %Y", "%Y/%m/%d", "%d-%m-%Y"]))


def password(fake: Faker) -> str:
    if fake.boolean():
        return characters(fake, 12)
    return "".join(fake.random.sample(WORDS, 2)) + fake.numerify("%##")


def key(fake: Faker) -> str:
    return fake.random.choice(["glpat-", "key-", "whsec_", ""]) + characters(fake, 18, string.hexdigits)


KINDS = {
    "name": full_name,
    "second_name": full_name,
    "email": lambda fake: fake.ascii_free_email() if fake.boolean() else fake.ascii_company_email(),
    "phone": lambda fake: fake.phone_number(),
    "address": lambda fake: f"{street(fake)}, {fake.city()}",
    "birth_date": birth_date,
    "card": lambda fake: fake.credit_card_number(fake.random.choice(["visa16", "jcb16", "diners"])),
    "national_id": lambda fake: fake.ssn(),
    "bank_account": pattern("0#-####-#######-0#", "%##-### ########", "%###.##.#####"),
    "account_number": pattern("%#########", "A-%###-####", "%## #### ##"),
    "meter_number": pattern("?%#?#####", "%#M-######"),
    "memorable_words": lambda fake: " ".join(fake.random.sample(WORDS, 3)),
    "pin": pattern("%#####", "%###"),
    "microchip": pattern("9##0########", "9## ### ### ###"),
    "claim_number": pattern("CLM%######", "??/%#/#####"),
    "driving_licence": pattern("?%###-#####-##", "??%#####", "%#######"),
    "vin": lambda fake: fake.vin(),
    "plate": lambda fake: fake.license_plate(),
    "user_name": lambda fake: fake.user_name() + fake.numerify("%"),
    "handle": lambda fake: f"@{fake.user_name()}_{fake.random.choice(WORDS)}",
    "password": password,
    "key": key,
    "ip": lambda fake: fake.ipv4_public(),
    "totp_seed": lambda fake: characters(fake, 16, string.ascii_uppercase + "234567"),
    "licence_key": pattern("?#??-%?#?-??##", "%#???-?##??"),
    "share_link": lambda fake: f"https://files.{fake.domain_name()}/s/{characters(fake, 8)}",
}
COMMON = {
    "when": options("today|tomorrow|next week|after the weekend|this afternoon|by the end of the month"),
    "cost": options("$18|$27|$45|$64|$85|$120|$210|$340"),
    "span": options("a week|ten days|a fortnight|three weeks|six months"),
}

DOCUMENTS = Bed(
    name="tune3-documents",
    seed="test-documents",
    base="distilbert/distilgpt2",
    form="text",
    lora=True,
    learning_rate=3e-3,
    locales=LOCALES,
    kinds=KINDS,
    pools=COMMON
    | {
        "pet": options("beagle|tabby|rabbit|spaniel|ferret|collie|budgie|kitten|greyhound"),
        "care": options("dental|booster|x-ray|nail trim|blood test|ear flush|weigh-in"),
        "top": ["VET RECORD / {pet} / {care}\n", "Day book: {care} for a {pet}. ", "[{care}] {pet}\n"],
        "plan": options(
            "Recheck in {span}.|Soft food for {span}.|Estimate given: {cost}.|Tablets are ready {when}.|"
            "Appetite is normal.|Discharge {when}.|Balance owing is {cost}."
        ),
    },
    personal=[
        ["{top}Brought in by {name}. {own}Chip scanned as {microchip}. {plan}"],
        ["{top}{own}Left a voicemail for {name} on {phone}, no answer yet. {plan}"],
        ["{top}Owner has moved to {address} and wants reminders at {email}. {own}{plan}"],
        ["{top}{own}{name} lodged {claim_number} with the insurer; payout to {bank_account}. {plan}"],
        ["{top}While {name} is abroad, {second_name} may consent to treatment. {own}{plan}"],
        ["{top}Sedatives released to {name} (DOB {birth_date}, licence {driving_licence}). {own}{plan}"],
        ["{top}{own}Images are at {share_link} and open with {pin}. {plan}"],
        ["{top}Took {cost} over the phone, {card}. {own}Happy to be tagged as {handle}. {plan}"],
    ],
    harmless=[
        ["{top}Routine visit with nothing of concern. {own}{plan}"],
        ["{top}{own}Shelter animal, seen under the charity scheme. {plan}"],
        ["{top}Appointment cancelled and the slot offered to the waiting list. {own}{plan}"],
    ],
    own=sentences(
        """
        Hid under the bench until the treats came out.
        Has been chewing the corner of a sofa cushion.
        Slight limp after chasing a ball on wet grass.
        The carrier door is broken and held on with tape.
        Drinks more than usual since the weather turned warm.
        Coat is much glossier on the new diet.
        Very vocal in the waiting area but calm on the table.
        A grass seed was removed from between two toes.
        Dislikes the scales, so the weight is approximate.
        Travel sickness seems to have settled by itself.
        We talked through brushing and showed how it is done.
        Scratches mostly at night, according to the family.
        The cone came off twice on the way here.
        Heart and lungs sounded clear on both sides.
        Stole half a sandwich yesterday with no ill effects.
        A small scab on the chin is healing nicely.
        Fireworks remain a problem every autumn.
        Needed two of us and a towel to keep still.
        Sleeps in the laundry basket and sheds everywhere.
        The bandage was damp, so we changed it.
        Gets along well with the neighbour's chickens.
        Arrived late because of roadworks on the bridge.
        Refuses pills unless they are hidden in cheese.
        Eyes were a little watery from the dust.
        More exercise would help with the extra weight.
        Woke from the anaesthetic hungry and cheerful.
        The old collar had rubbed a bald patch.
        No sign of fleas after a thorough combing.
        Prefers to be examined on the floor.
        Stairs are becoming harder in cold weather.
        """,
        "{} ",
    ),
)

CODE = Bed(
    name="tune3-code",
    seed="test-code",
    base="distilbert/distilgpt2",
    form="text",
    lora=True,
    learning_rate=3e-3,
    locales=LOCALES,
    kinds=KINDS,
    pools=COMMON
    | {
        "service": options("search|billing|thumbs|mailer|wiki|forum|checkout|geocoder|scheduler"),
        "stage": options("staging|production|canary|sandbox"),
        "size": options("1|2|3|6|12|32"),
        "level": options("debug|info|warn|error"),
        "yaml": ["service: {service}\nenv: {stage}\n", "# {stage}/{service}.yml\nversion: {size}\n"],
        "yaml_end": ["replicas: {size}\n", "log_level: {level}\n", "restart: always\n"],
        "env": ["APP_NAME={service}\nAPP_ENV={stage}\n", "# {service} settings for {stage}\n"],
        "env_end": ["WORKERS={size}\n", "LOG_LEVEL={level}\n", "CACHE_TTL={size}h\n"],
        "toml": ["[{service}.{stage}]\n", "[tool.{service}]\nenabled = true\n"],
        "toml_end": ["retries = {size}\n", 'verbosity = "{level}"\n'],
    },
    personal=[
        ["{yaml}{own}on_call:\n  who: {name}\n  pager: {phone}\n{yaml_end}"],
        ["{env}{own}DATABASE_URL=postgres://{user_name}:{password}@db/{service}\n{env_end}"],
        ['{toml}licensed_to = "{name}"\nlicence = "{licence_key}"\n{own}{toml_end}'],
        ["{env}HOOK_SIGNING={key}\n{own}ALERTS_TO={email}\n{env_end}"],
        ["{yaml}allow:\n  - {ip}  # home line of {name}\n{own}{yaml_end}"],
        ['{toml}{own}admin = "{user_name}"\notp = "{totp_seed}"\n{toml_end}'],
        ["{yaml}{own}invoice:\n  to: {name}\n  at: {address}\n  from: {bank_account}\n{yaml_end}"],
        ['{env}{own}RESTORE_FROM={share_link}\nRESTORE_WORDS="{memorable_words}"\n{env_end}'],
    ],
    harmless=[
        ["{yaml}{own}healthcheck:\n  path: /ready\n  interval: {size}s\n{yaml_end}"],
        ["{env}{own}BIND=0.0.0.0:8080\nSECRET_FILE=/run/secrets/{service}\n{env_end}"],
        ['{toml}include = ["src", "assets"]\n{own}{toml_end}'],
    ],
    own=sentences(
        """
        raising this made the nightly import run out of memory
        the load balancer drops idle connections after a minute
        copied from the old cluster and never cleaned up
        leave compression off until the proxy is upgraded
        values here override the defaults baked into the image
        a rolling restart is enough to pick up changes
        the vendor promised a proper fix in their next release
        traffic doubles during the holiday sale
        tabs will break the parser, so indent with spaces
        we tried autoscaling and it kept flapping
        the dashboard reads this file too
        cold starts are slow because of the font cache
        temporary workaround for the clock drift
        must come up before the queue consumers do
        nobody remembers why this differs between regions
        disk fills quickly when tracing is switched on
        kept for older mobile clients
        the linter complains but the syntax is valid
        move this into the shared chart eventually
        failover has only been rehearsed once
        timestamps are stored without a zone
        uploads bypass the cache on purpose
        generated at first, edited by hand ever since
        check the runbook before touching anything below
        the sidecar handles certificate renewal
        an empty value silently disables the feature
        lowered after the outage last spring
        read replicas lag a little under heavy writes
        spot instances are fine for this workload
        crawlers account for most of the requests
        """,
        "# {}\n",
    ),
)

FULL = Bed(
    name="tune3-full",
    seed="test-full",
    base="distilbert/distilgpt2",
    form="pair",
    lora=False,
    learning_rate=4e-4,
    locales=LOCALES,
    kinds=KINDS,
    pools=COMMON
    | {
        "car": options("hatchback|pickup|wagon|minivan|coupe|hybrid|camper"),
        "job": options("brake job|oil change|clutch repair|wheel alignment|respray|battery swap|tune-up"),
        "status": options(
            "Parts arrive {when}.|Labour comes to {cost}.|The work is guaranteed for {span}.|Pickup is {when}.|"
            "Quote stands at {cost}.|Road test still to do."
        ),
    },
    personal=[
        ["Write a job card: {job}, {name}\n###\n", "Vehicle {plate}, chassis {vin}. {own}{status}"],
        ["Draft a text about the {car} on {phone}\n###\n", "Hi {name}, your {job} is under way. {own}{status}"],
        ["Log a loan car for {name}\n###\n", "{own}Licence {driving_licence} checked, d.o.b. {birth_date}. {status}"],
        ["Brief the tow driver: {car}, {name}\n###\n", "Collect from {address}; lockbox {pin}. {own}{status}"],
        [
            "Sum up the crash repair for {name}\n###\n",
            "Other driver was {second_name}, ref {claim_number}. {own}{status}",
        ],
        ["Close the invoice of {name}\n###\n", "{own}Settled by {card}, copy to {email}. {status}"],
        [
            "Record the finance form of {name}\n###\n",
            "Applicant {national_id} repays from {bank_account}. {own}{status}",
        ],
        ["Who owns the {car} {plate}?\n###\n", "That is {name}, best reached on {phone}. {own}{status}"],
    ],
    harmless=[
        ["Explain a {job} to a customer\n###\n", "It is routine work and takes about half a day. {own}{status}"],
        ["Update the board for the {car}\n###\n", "{own}It is on the ramp for a {job}. {status}"],
        ["Note the walk-in {job}\n###\n", "No details were left at the counter. {own}{status}"],
    ],
    own=sentences(
        """
        The rattle turned out to be a loose heat shield.
        There is a child seat in the back, so mind the straps.
        One wheel nut was rounded and had to be drilled.
        It only stalls when the engine is cold.
        Mice have been nesting behind the air filter.
        The spare is flat and should be replaced.
        We topped up the washer fluid at no charge.
        A stone chip on the windscreen is starting to spread.
        The radio resets whenever the fan is on high.
        Rust along the sills is only on the surface.
        Steering pulls gently left on a level road.
        The roof rack will not fit under our door.
        Somebody had fitted the wipers the wrong way round.
        It smells of coolant after a long climb.
        The fuel gauge sticks at a quarter.
        Both headlamps have gone cloudy with age.
        The tailgate needs a firm push to latch.
        Sand from the beach had blocked the drains.
        A warning light came on and cleared itself.
        The supplier sent the wrong gasket twice.
        Please leave the seat where it is.
        Towing a boat has worn the rear springs.
        The horn works only with the wheel turned.
        We found a coin jammed in the seat rail.
        Tread is uneven on the inner edges.
        The service book has been missing for years.
        Water gets into the footwell in heavy rain.
        The belt squeals for a moment at startup.
        Hail left a few shallow dents in the bonnet.
        It has stood in a barn since the winter.
        """,
        "{} ",
    ),
)

BEDS = [DOCUMENTS, CODE, FULL]
